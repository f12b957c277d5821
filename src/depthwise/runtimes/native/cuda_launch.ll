; A Python function of (stream, *addresses) that launches a record's CUDA kernel. Between a model's other operators,
; where nothing is in the processor's caches, the same through ctypes costs more than the driver does.
; HEADER stands for the size of an object's header. A kernel has fewer than 128 arguments.

%Config = type { [4 x i64], i64, i64, i64 }  ; a CUlaunchConfig: sizes, the stream, and no attributes
%Record = type {
  ptr, ptr, ptr, ptr, ptr,  ; PyLong_AsLongLong, PyEval_SaveThread, PyEval_RestoreThread, PyObject_CallFunction, Py_IncRef
  ptr, ptr, ptr, ptr,       ; cuCtxGetCurrent, cuCtxPushCurrent, cuCtxPopCurrent, cuLaunchKernelEx
  ptr, ptr,                 ; None, and a function that raises the error for a status
  ptr, ptr,                 ; the context and the kernel
  i64, i64,                 ; how many arrays it takes, and how many arguments in all
  %Config,
  [0 x i64]                 ; its integers
}

define private ptr @field(ptr %record, i64 %index) nounwind {
  %at = getelementptr ptr, ptr %record, i64 %index
  %field = load ptr, ptr %at
  ret ptr %field
}

; The context is selected only where it is not current, as on autograd's threads, which begin with none.
define private i32 @start(ptr %record, ptr %config, ptr %table) nounwind {
entry:
  %current.at = alloca ptr
  store ptr null, ptr %current.at
  %get = call ptr @field(ptr %record, i64 5)
  %launch = call ptr @field(ptr %record, i64 8)
  %context = call ptr @field(ptr %record, i64 11)
  %kernel = call ptr @field(ptr %record, i64 12)
  call i32 %get(ptr %current.at)
  %current = load ptr, ptr %current.at
  %is.current = icmp eq ptr %current, %context
  br i1 %is.current, label %direct, label %select
direct:
  %status = call i32 %launch(ptr %config, ptr %kernel, ptr %table, ptr null)
  ret i32 %status
select:
  %push = call ptr @field(ptr %record, i64 6)
  %pushed = call i32 %push(ptr %context)
  %is.selected = icmp eq i32 %pushed, 0
  br i1 %is.selected, label %selected, label %refused
selected:
  %later.status = call i32 %launch(ptr %config, ptr %kernel, ptr %table, ptr null)
  %pop = call ptr @field(ptr %record, i64 7)
  call i32 %pop(ptr %current.at)
  ret i32 %later.status
refused:
  ret i32 %pushed
}

define ptr @call(ptr %self, ptr %objects, i64 %given) nounwind {
entry:
  %config = alloca %Config
  %numbers = alloca [128 x i64]  ; the stream, and then the addresses
  %table = alloca [128 x ptr]
  %format = alloca [2 x i8]
  %record.at = getelementptr i8, ptr %self, i64 HEADER
  %record = load ptr, ptr %record.at
  %none = call ptr @field(ptr %record, i64 9)
  %arrays.at = getelementptr %Record, ptr %record, i64 0, i32 13
  %arrays = load i64, ptr %arrays.at
  %count.at = getelementptr %Record, ptr %record, i64 0, i32 14
  %count = load i64, ptr %count.at
  %needed = add i64 %arrays, 1
  %has.all = icmp eq i64 %given, %needed
  br i1 %has.all, label %read, label %fail
read:
  %index = phi i64 [0, %entry], [%index.next, %keep]
  %object = call ptr @field(ptr %objects, i64 %index)
  %is.none = icmp eq ptr %object, %none
  %is.stream = icmp eq i64 %index, 0
  %is.default = and i1 %is.none, %is.stream
  br i1 %is.default, label %keep, label %convert
convert:
  %as.integer = call ptr @field(ptr %record, i64 0)
  %converted = call i64 %as.integer(ptr %object)
  %is.error = icmp eq i64 %converted, -1
  br i1 %is.error, label %raised, label %keep
keep:
  %number = phi i64 [0, %read], [%converted, %convert]
  %number.at = getelementptr i64, ptr %numbers, i64 %index
  store i64 %number, ptr %number.at
  %index.next = add i64 %index, 1
  %more.objects = icmp slt i64 %index.next, %given
  br i1 %more.objects, label %read, label %point
point:
  %place = phi i64 [0, %keep], [%place.next, %point]
  %place.next = add i64 %place, 1
  %address.at = getelementptr i64, ptr %numbers, i64 %place.next
  %which = sub i64 %place, %arrays
  %integer.at = getelementptr %Record, ptr %record, i64 0, i32 16, i64 %which
  %is.array = icmp slt i64 %place, %arrays
  %argument.at = select i1 %is.array, ptr %address.at, ptr %integer.at
  %entry.at = getelementptr ptr, ptr %table, i64 %place
  store ptr %argument.at, ptr %entry.at
  %more.places = icmp slt i64 %place.next, %count
  br i1 %more.places, label %point, label %launch
launch:
  %sizes.at = getelementptr %Record, ptr %record, i64 0, i32 15
  %sizes = load %Config, ptr %sizes.at
  %stream = load i64, ptr %numbers
  %whole = insertvalue %Config %sizes, i64 %stream, 1
  store %Config %whole, ptr %config
  ; Without the GIL, since a launch waits while the driver's queue is full.
  %save = call ptr @field(ptr %record, i64 1)
  %restore = call ptr @field(ptr %record, i64 2)
  %thread = call ptr %save()
  %status = call i32 @start(ptr %record, ptr %config, ptr %table)
  call void %restore(ptr %thread)
  %has.started = icmp eq i32 %status, 0
  br i1 %has.started, label %done, label %fail
done:
  %hold = call ptr @field(ptr %record, i64 4)
  call void %hold(ptr %none)
  ret ptr %none
fail:
  %reason = phi i32 [1, %entry], [%status, %launch]  ; 1 is CUDA_ERROR_INVALID_VALUE
  store [2 x i8] c"i\00", ptr %format
  %invoke = call ptr @field(ptr %record, i64 3)
  %raise = call ptr @field(ptr %record, i64 10)
  %nothing = call ptr (ptr, ptr, ...) %invoke(ptr %raise, ptr %format, i32 %reason)
  ret ptr %nothing
raised:
  ret ptr null
}
