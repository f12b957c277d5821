; The handlers that XLA calls. Each finds a table of launches by the call's key, and gives it to the native runner.
;
; The first group of types follows xla/ffi/api/c_api.h, where each record begins with its size and a list of extensions.

%Version = type { i64, ptr, i32, i32 }                     ; major, minor
%Api = type { i64, ptr, %Version, ptr, [18 x ptr] }        ; a pointer for XLA's own use, and the functions
%Extension = type { i64, i32, ptr, ptr }                   ; size, type, the next one, and for type 1 the metadata
%Metadata = type { i64, %Version, i32 }                    ; size, version, traits
%Buffer = type { i64, ptr, i32, ptr }                      ; type, data
%Buffers = type { i64, ptr, i64, ptr, ptr }                ; count, kinds, buffers
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr }        ; count, kinds, names, values; sorted by name
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, %Attributes }  ; API, context, stage, operands, results
%Scalar = type { i32, ptr }                                ; type, value
%Text = type { ptr, i64 }
%NewError = type { i64, ptr, ptr, i32 }                    ; message, code
%Query = type { i64, ptr, ptr, ptr }                       ; context, and the answer

%Entry = type { ptr, i64, i64, ptr, ptr }                  ; the bucket's next entry, key, device, runner, table

@buckets = internal global [1024 x ptr] zeroinitializer
; These two are Python functions, which run only when a table is missing or a launch has failed.
@restore = internal global ptr null
@describe_status = internal global ptr null
@malformed = private constant [51 x i8] c"depthwise did not make this call of its FFI target\00"

define void @start(ptr %restore, ptr %describe_status) nounwind {
  store ptr %restore, ptr @restore
  store ptr %describe_status, ptr @describe_status
  ret void
}

define private ptr @bucket(i64 %key) nounwind {
  %index = and i64 %key, 1023
  %bucket = getelementptr ptr, ptr @buckets, i64 %index
  ret ptr %bucket
}

; One thread at a time may insert, while any number search. Entries are never removed.
define void @insert(ptr %new) nounwind {
  %fields = load %Entry, ptr %new
  %key = extractvalue %Entry %fields, 1
  %bucket = call ptr @bucket(i64 %key)
  %first = load ptr, ptr %bucket
  store ptr %first, ptr %new
  store atomic ptr %new, ptr %bucket release, align 8
  ret void
}

define private ptr @find(i64 %key, i64 %device) nounwind {
entry:
  %bucket = call ptr @bucket(i64 %key)
  %first = load atomic ptr, ptr %bucket acquire, align 8
  br label %each
each:
  %at = phi ptr [%first, %entry], [%next, %compare]
  %is.end = icmp eq ptr %at, null
  br i1 %is.end, label %done, label %compare
compare:
  %fields = load %Entry, ptr %at
  %next = extractvalue %Entry %fields, 0
  %its.key = extractvalue %Entry %fields, 1
  %its.device = extractvalue %Entry %fields, 2
  %same.key = icmp eq i64 %its.key, %key
  %same.device = icmp eq i64 %its.device, %device
  %is.match = and i1 %same.key, %same.device
  br i1 %is.match, label %done, label %each
done:
  ret ptr %at
}

; Calls one of the API's functions, which all take one record and return an error or null.
define private ptr @call_api(ptr %frame, i64 %index, ptr %record) nounwind {
  %api.at = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %function.at = getelementptr %Api, ptr %api, i64 0, i32 4, i64 %index
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %record)
  ret ptr %error
}

define private ptr @new_error(ptr %frame, ptr %message) nounwind {
  %record = alloca %NewError
  %fields = insertvalue %NewError { i64 32, ptr null, ptr null, i32 9 }, ptr %message, 2  ; FAILED_PRECONDITION
  store %NewError %fields, ptr %record
  %error = call ptr @call_api(ptr %frame, i64 0, ptr %record)  ; XLA_FFI_Error_Create
  ret ptr %error
}

; Asks the API something about the call, and leaves the answer in `query`.
define private ptr @ask(ptr %frame, i64 %index, ptr %query) nounwind {
  %context.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %context.at
  %fields = insertvalue %Query { i64 32, ptr null, ptr null, ptr null }, ptr %context, 2
  store %Query %fields, ptr %query
  %error = call ptr @call_api(ptr %frame, i64 %index, ptr %query)
  ret ptr %error
}

; XLA first calls a handler only to learn its version and traits. The result says whether this is that call.
define private i1 @answer_metadata(ptr %frame, i32 %traits) nounwind {
entry:
  %extension.at = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is.plain = icmp eq ptr %extension, null
  br i1 %is.plain, label %no, label %extended
extended:
  %type.at = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %type = load i32, ptr %type.at
  %is.metadata = icmp eq i32 %type, 1
  br i1 %is.metadata, label %yes, label %no
yes:
  %metadata.at = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  store %Version { i64 24, ptr null, i32 0, i32 3 }, ptr %version.at
  %traits.at = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store i32 %traits, ptr %traits.at
  ret i1 true
no:
  ret i1 false
}

; Copies the addresses of two buffers: the operands, or the result and the workspace.
define private void @copy_addresses(%Buffers %list, ptr %into) nounwind {
  %buffers = extractvalue %Buffers %list, 4
  %both = load [2 x ptr], ptr %buffers
  %first = extractvalue [2 x ptr] %both, 0
  %second = extractvalue [2 x ptr] %both, 1
  %first.at = getelementptr %Buffer, ptr %first, i64 0, i32 3
  %second.at = getelementptr %Buffer, ptr %second, i64 0, i32 3
  %first.data = load ptr, ptr %first.at
  %second.data = load ptr, ptr %second.at
  %one = insertvalue [2 x ptr] undef, ptr %first.data, 0
  %two = insertvalue [2 x ptr] %one, ptr %second.data, 1
  store [2 x ptr] %two, ptr %into
  ret void
}

; A call has two operands, two results, and two attributes: the key, and the text of which it is the hash.
define private ptr @run_call(ptr %frame, i64 %device, ptr %stream) nounwind {
entry:
  %addresses = alloca [4 x ptr]
  %fields = load %Frame, ptr %frame
  %operands = extractvalue %Frame %fields, 5
  %results = extractvalue %Frame %fields, 6
  %operand.count = extractvalue %Buffers %operands, 2
  %result.count = extractvalue %Buffers %results, 2
  %attribute.count = extractvalue %Frame %fields, 7, 2
  %has.operands = icmp eq i64 %operand.count, 2
  %has.results = icmp eq i64 %result.count, 2
  %has.attributes = icmp eq i64 %attribute.count, 2
  %has.buffers = and i1 %has.operands, %has.results
  %has.all = and i1 %has.buffers, %has.attributes
  br i1 %has.all, label %check.kinds, label %refuse
check.kinds:
  %kinds.at = extractvalue %Frame %fields, 7, 3
  %kinds = load i64, ptr %kinds.at, align 4
  %are.right = icmp eq i64 %kinds, u0x0000000400000003  ; a scalar, and then a string
  br i1 %are.right, label %check.key, label %refuse
check.key:
  %values.at = extractvalue %Frame %fields, 7, 5
  %values = load [2 x ptr], ptr %values.at
  %scalar.at = extractvalue [2 x ptr] %values, 0
  %scalar = load %Scalar, ptr %scalar.at
  %key.type = extractvalue %Scalar %scalar, 0
  %is.int64 = icmp eq i32 %key.type, 5
  br i1 %is.int64, label %read.key, label %refuse
read.key:
  %key.at = extractvalue %Scalar %scalar, 1
  %key = load i64, ptr %key.at
  br label %search
search:
  %found = call ptr @find(i64 %key, i64 %device)
  %is.missing = icmp eq ptr %found, null
  br i1 %is.missing, label %missing, label %launch
missing:
  %text.at = extractvalue [2 x ptr] %values, 1
  %text = load %Text, ptr %text.at
  %characters = extractvalue %Text %text, 0
  %length = extractvalue %Text %text, 1
  %restore = load ptr, ptr @restore
  %reason = call ptr %restore(i64 %key, i64 %device, ptr %characters, i64 %length)
  %is.restored = icmp eq ptr %reason, null
  br i1 %is.restored, label %search.again, label %fail
search.again:
  %restored = call ptr @find(i64 %key, i64 %device)
  %is.still.missing = icmp eq ptr %restored, null
  br i1 %is.still.missing, label %refuse, label %launch
launch:
  %entry.at = phi ptr [%found, %search], [%restored, %search.again]
  %written = getelementptr ptr, ptr %addresses, i64 2
  call void @copy_addresses(%Buffers %operands, ptr %addresses)
  call void @copy_addresses(%Buffers %results, ptr %written)
  %known = load %Entry, ptr %entry.at
  %runner = extractvalue %Entry %known, 3
  %table = extractvalue %Entry %known, 4
  %status = call i32 %runner(ptr %table, ptr %stream, ptr %addresses)
  %has.run = icmp eq i32 %status, 0
  br i1 %has.run, label %done, label %not.launched
done:
  ret ptr null
not.launched:
  %describe = load ptr, ptr @describe_status
  %description = call ptr %describe(i32 %status)
  br label %fail
refuse:
  br label %fail
fail:
  %message = phi ptr [%reason, %missing], [%description, %not.launched], [@malformed, %refuse]
  %error = call ptr @new_error(ptr %frame, ptr %message)
  ret ptr %error
}

; All of JAX's CPU devices share one table, under the device number -1.
define ptr @on_cpu(ptr %frame) nounwind {
entry:
  %is.answered = call i1 @answer_metadata(ptr %frame, i32 0)
  br i1 %is.answered, label %answered, label %run
answered:
  ret ptr null
run:
  %error = call ptr @run_call(ptr %frame, i64 -1, ptr null)
  ret ptr %error
}

define ptr @on_cuda(ptr %frame) nounwind {
entry:
  %query = alloca %Query
  %answer.at = getelementptr %Query, ptr %query, i64 0, i32 3
  %is.answered = call i1 @answer_metadata(ptr %frame, i32 1)  ; XLA may capture the launches in a CUDA graph
  br i1 %is.answered, label %stop, label %ask.stream
ask.stream:
  %stream.error = call ptr @ask(ptr %frame, i64 4, ptr %query)  ; XLA_FFI_Stream_Get
  %stream = load ptr, ptr %answer.at
  %has.stream = icmp eq ptr %stream.error, null
  br i1 %has.stream, label %ask.device, label %stop
ask.device:
  %device.error = call ptr @ask(ptr %frame, i64 17, ptr %query)  ; XLA_FFI_DeviceOrdinal_Get
  %ordinal = load i32, ptr %answer.at
  %has.device = icmp eq ptr %device.error, null
  br i1 %has.device, label %run, label %stop
run:
  %device = zext i32 %ordinal to i64
  %error = call ptr @run_call(ptr %frame, i64 %device, ptr %stream)
  ret ptr %error
stop:
  %outcome = phi ptr [null, %entry], [%stream.error, %ask.stream], [%device.error, %ask.device]
  ret ptr %outcome
}
