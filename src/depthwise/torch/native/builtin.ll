; A built-in Python function that makes the key of its arguments and launches their entry. It needs table.ll.
; HEADER stands for the size of an object's header. A tensor's `at::Tensor` follows it, and the type ends it.

%Function = type {
  i64,       ; the number that its keys begin with
  ptr, ptr,  ; Python functions: of the same arguments, for those with no key, and of (key, status, *arguments)
  i64,       ; a bit for each argument that the kernels write to
  i64        ; whether a profiler must see its calls
}

; The dispatch keys of the modes, transforms and tracers that must see every operator.
@watchers = global [WATCHERS x i64] zeroinitializer
@of_one_tuple = private constant [6 x i8] c"((O))\00"

@python.None = external global i8
@python.bool = external global i8
@python.int = external global i8
@python.float = external global i8
@python.str = external global i8
@python.tuple = external global i8
@python.list = external global i8
@python.dtype = external global i8
@python.Tensor = external global i8
@python.Parameter = external global i8
@python.increment_version = external global i8

declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyLong_FromLongLong(i64)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyUnicode_AsUTF8AndSize(ptr, ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i64 @PyObject_Size(ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @PyErr_Clear()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare i1 @aoti_torch_grad_mode_is_enabled()
declare i1 @torch.requires_grad(ptr)
declare i1 @torch.is_key_included(i32)
declare i1 @torch.has_function_mode()
declare i1 @torch.is_profiled()
declare i1 @torch.has_autocast(i32)
declare i8 @torch.autocast_type(i32)
declare i1 @torch.has_cudnn(ptr)
declare i1 @torch.has_onednn(ptr)
declare ptr @torch.wrap(ptr)

define private i1 @is_watched(i1 %heeds.profiler) nounwind {
entry:
  %has.mode = call i1 @torch.has_function_mode()
  br i1 %heeds.profiler, label %profiler, label %each
profiler:
  %is.profiled = call i1 @torch.is_profiled()
  %either = or i1 %has.mode, %is.profiled
  br label %each
each:
  %index = phi i64 [0, %entry], [0, %profiler], [%index.next, %each]
  %so.far = phi i1 [%has.mode, %entry], [%either, %profiler], [%is.watched, %each]
  %watcher.at = getelementptr i64, ptr @watchers, i64 %index
  %wide.watcher = load i64, ptr %watcher.at
  %watcher = trunc i64 %wide.watcher to i32
  %is.included = call i1 @torch.is_key_included(i32 %watcher)
  %is.watched = or i1 %so.far, %is.included
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, WATCHERS
  br i1 %more, label %each, label %done
done:
  ret i1 %is.watched
}

define private void @put_autocast(ptr %key, i32 %device.type) nounwind {
  %is.enabled = call i1 @torch.has_autocast(i32 %device.type)
  %dtype = call i8 @torch.autocast_type(i32 %device.type)
  %wide = zext i8 %dtype to i64
  %word = select i1 %is.enabled, i64 %wide, i64 -1
  call void @put(ptr %key, i64 %word)
  ret void
}

define private void @put_settings(ptr %key) nounwind {
  call void @put_autocast(ptr %key, i32 0)  ; the CPU
  call void @put_autocast(ptr %key, i32 1)  ; CUDA
  %context = call ptr @torch.global_context()
  %has.cudnn = call i1 @torch.has_cudnn(ptr %context)
  %has.onednn = call i1 @torch.has_onednn(ptr %context)
  %cudnn = zext i1 %has.cudnn to i64
  %onednn = zext i1 %has.onednn to i64
  call void @put(ptr %key, i64 %cudnn)
  call void @put(ptr %key, i64 %onednn)
  ret void
}

; Adds the object's type and value. It may be a number, string, dtype or None, or a tuple or list of such values.
define private void @put_value(ptr %key, ptr %object, ptr %type) nounwind {
entry:
  %overflow.at = alloca i32
  %length.at = alloca i64
  %type.word = ptrtoint ptr %type to i64
  call void @put(ptr %key, i64 %type.word)
  %is.int = icmp eq ptr %type, @python.int
  br i1 %is.int, label %int, label %not.int
int:
  %integer = call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow.at)
  call void @put(ptr %key, i64 %integer)
  %overflow = load i32, ptr %overflow.at
  %fits = icmp eq i32 %overflow, 0
  br i1 %fits, label %done, label %refuse
not.int:
  %is.tuple = icmp eq ptr %type, @python.tuple
  %is.list = icmp eq ptr %type, @python.list
  %is.sequence = or i1 %is.tuple, %is.list
  br i1 %is.sequence, label %sequence, label %not.sequence
sequence:
  %length = call i64 @PyObject_Size(ptr %object)
  call void @put(ptr %key, i64 %length)
  br label %each
each:  ; A list that holds itself ends when the key is spoiled.
  %index = phi i64 [0, %sequence], [%index.next, %add]
  %is.spoiled = call i1 @is_spoiled(ptr %key)
  %is.past = icmp sge i64 %index, %length
  %is.over = or i1 %is.spoiled, %is.past
  br i1 %is.over, label %done, label %take
take:
  %item = call ptr @PySequence_GetItem(ptr %object, i64 %index)
  %is.gone = icmp eq ptr %item, null
  br i1 %is.gone, label %raised, label %add
add:
  %item.type = call ptr @type_of(ptr %item)
  call void @put_value(ptr %key, ptr %item, ptr %item.type)
  call void @Py_DecRef(ptr %item)
  %index.next = add i64 %index, 1
  br label %each
not.sequence:
  %is.none = icmp eq ptr %object, @python.None
  %is.bool = icmp eq ptr %type, @python.bool
  %is.dtype = icmp eq ptr %type, @python.dtype
  %is.constant = or i1 %is.none, %is.bool
  %is.singleton = or i1 %is.constant, %is.dtype
  br i1 %is.singleton, label %singleton, label %not.singleton
singleton:
  %identity = ptrtoint ptr %object to i64
  call void @put(ptr %key, i64 %identity)
  ret void
not.singleton:
  %is.float = icmp eq ptr %type, @python.float
  br i1 %is.float, label %float, label %not.float
float:
  %real = call double @PyFloat_AsDouble(ptr %object)
  %bits = bitcast double %real to i64
  call void @put(ptr %key, i64 %bits)
  ret void
not.float:
  %is.str = icmp eq ptr %type, @python.str
  br i1 %is.str, label %str, label %refuse
str:
  %text = call ptr @PyUnicode_AsUTF8AndSize(ptr %object, ptr %length.at)
  %is.invalid = icmp eq ptr %text, null
  br i1 %is.invalid, label %raised, label %encoded
encoded:
  %bytes = load i64, ptr %length.at
  call void @put_text(ptr %key, ptr %text, i64 %bytes)
  ret void
raised:
  call void @PyErr_Clear()
  br label %refuse
refuse:
  call void @spoil(ptr %key)
  ret void
done:
  ret void
}

define private ptr @type_of(ptr %object) nounwind {
  %body = getelementptr i8, ptr %object, i64 HEADER
  %type.at = getelementptr ptr, ptr %body, i64 -1
  %type = load ptr, ptr %type.at
  ret ptr %type
}

; A tensor's part of the key begins with 1 if autograd would record a call on it, and otherwise with 0.
define private void @put_objects(ptr %key, ptr %objects, i64 %count) nounwind {
entry:
  %is.recording = call i1 @aoti_torch_grad_mode_is_enabled()
  br label %each
each:
  %index = phi i64 [0, %entry], [%index.next, %tensor], [%index.next, %value]
  %index.next = add i64 %index, 1
  %more = icmp slt i64 %index, %count
  br i1 %more, label %take, label %done
take:
  %object.at = getelementptr ptr, ptr %objects, i64 %index
  %object = load ptr, ptr %object.at
  %type = call ptr @type_of(ptr %object)
  %is.tensor = icmp eq ptr %type, @python.Tensor
  %is.parameter = icmp eq ptr %type, @python.Parameter
  %is.either = or i1 %is.tensor, %is.parameter
  br i1 %is.either, label %tensor, label %value
tensor:
  %handle = getelementptr i8, ptr %object, i64 HEADER
  %implementation = load ptr, ptr %handle
  %requires.grad = call i1 @torch.requires_grad(ptr %implementation)
  %is.recorded = and i1 %is.recording, %requires.grad
  %flag = zext i1 %is.recorded to i64
  call void @put(ptr %key, i64 %flag)
  call void @put_tensor(ptr %key, ptr %handle)
  br label %each
value:
  call void @put_value(ptr %key, ptr %object, ptr %type)
  br label %each
done:
  ret void
}

; Tells autograd that the tensors among these arguments have changed. Returns whether that raised no error.
define private i1 @mark_written(ptr %objects, i64 %count, i64 %written) nounwind {
entry:
  br label %each
each:
  %index = phi i64 [0, %entry], [%index.next, %take], [%index.next, %marked]
  %index.next = add i64 %index, 1
  %rest = lshr i64 %written, %index
  %has.rest = icmp ne i64 %rest, 0
  %is.given = icmp slt i64 %index, %count
  %more = and i1 %has.rest, %is.given
  br i1 %more, label %take, label %done
take:
  %object.at = getelementptr ptr, ptr %objects, i64 %index
  %object = load ptr, ptr %object.at
  %is.written = trunc i64 %rest to i1
  %is.present = icmp ne ptr %object, @python.None
  %is.changed = and i1 %is.written, %is.present
  br i1 %is.changed, label %mark, label %each
mark:
  %nothing = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr @python.increment_version, ptr @of_one_tuple, ptr %object)
  %has.raised = icmp eq ptr %nothing, null
  br i1 %has.raised, label %raised, label %marked
marked:
  call void @Py_DecRef(ptr %nothing)
  br label %each
done:
  ret i1 true
raised:
  ret i1 false
}

define private ptr @wrap_and_delete(ptr %handles, i64 %index) nounwind {
  %handle.at = getelementptr ptr, ptr %handles, i64 %index
  %handle = load ptr, ptr %handle.at
  %object = call ptr @torch.wrap(ptr %handle)
  call i32 @aoti_torch_delete_tensor_object(ptr %handle)
  ret ptr %object
}

; Returns a lone result as it is, and any others as a tuple.
define private ptr @deliver(ptr %handles, i64 %count) nounwind {
entry:
  %is.lone = icmp eq i64 %count, 1
  br i1 %is.lone, label %lone, label %several
lone:
  %only = call ptr @wrap_and_delete(ptr %handles, i64 0)
  ret ptr %only
several:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %has.failed = icmp eq ptr %tuple, null
  br i1 %has.failed, label %failed, label %each
each:
  %index = phi i64 [0, %several], [%index.next, %take]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %take, label %done
take:
  %object = call ptr @wrap_and_delete(ptr %handles, i64 %index)
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %index, ptr %object)
  %index.next = add i64 %index, 1
  br label %each
done:
  ret ptr %tuple
failed:
  call void @delete_tensors(ptr %handles, i64 0, i64 %count)
  ret ptr null
}

define private ptr @ask_python(ptr %function, ptr %key, i32 %status, ptr %objects, i64 %count) nounwind {
entry:
  %all = alloca [66 x ptr]
  %bytes = call i64 @key_bytes(ptr %key)
  %key.object = call ptr @PyBytes_FromStringAndSize(ptr %key, i64 %bytes)
  %wide.status = sext i32 %status to i64
  %status.object = call ptr @PyLong_FromLongLong(i64 %wide.status)
  %status.at = getelementptr ptr, ptr %all, i64 1
  store ptr %key.object, ptr %all
  store ptr %status.object, ptr %status.at
  %has.key = icmp ne ptr %key.object, null
  %has.status = icmp ne ptr %status.object, null
  %has.both = and i1 %has.key, %has.status
  br i1 %has.both, label %each, label %done
each:
  %index = phi i64 [0, %entry], [%index.next, %copy]
  %place = add i64 %index, 2
  %more = icmp slt i64 %index, %count
  br i1 %more, label %copy, label %ask
copy:
  %from = getelementptr ptr, ptr %objects, i64 %index
  %to = getelementptr ptr, ptr %all, i64 %place
  %object = load ptr, ptr %from
  store ptr %object, ptr %to
  %index.next = add i64 %index, 1
  br label %each
ask:
  %answer = call ptr @PyObject_Vectorcall(ptr %function, ptr %all, i64 %place, ptr null)
  br label %done
done:
  %result = phi ptr [null, %entry], [%answer, %ask]
  call void @Py_DecRef(ptr %key.object)
  call void @Py_DecRef(ptr %status.object)
  ret ptr %result
}

define ptr @call(ptr %self, ptr %objects, i64 %count, ptr %keywords) nounwind {
start:
  %key = alloca %Key
  %handles = alloca %Handles
  %record.at = getelementptr i8, ptr %self, i64 HEADER
  %record = load ptr, ptr %record.at
  %fields = load %Function, ptr %record
  %heeds = extractvalue %Function %fields, 4
  %heeds.profiler = trunc i64 %heeds to i1
  %is.watched = call i1 @is_watched(i1 %heeds.profiler)
  %has.keywords = icmp ne ptr %keywords, null
  %has.too.many = icmp sgt i64 %count, 63
  %is.odd = or i1 %has.keywords, %has.too.many
  %is.refused = or i1 %is.watched, %is.odd
  br i1 %is.refused, label %otherwise, label %describe
describe:
  %owner = extractvalue %Function %fields, 0
  call void @begin(ptr %key, i64 %owner)
  call void @put_settings(ptr %key)
  call void @put_objects(ptr %key, ptr %objects, i64 %count)
  %is.spoiled = call i1 @is_spoiled(ptr %key)
  br i1 %is.spoiled, label %otherwise, label %look.up
look.up:
  %bucket = call ptr @enter(ptr %key)
  %entry = call ptr @find(ptr %bucket, ptr %key)
  %is.missing = icmp eq ptr %entry, null
  br i1 %is.missing, label %missing, label %found
missing:
  call void @leave(ptr %bucket)
  br label %python
found:
  %function = call ptr @python_function_of(ptr %entry)
  %is.native = icmp eq ptr %function, null
  br i1 %is.native, label %mark, label %forward
forward:
  call void @Py_IncRef(ptr %function)
  call void @leave(ptr %bucket)
  %forwarded = call ptr @PyObject_Vectorcall(ptr %function, ptr %objects, i64 %count, ptr null)
  call void @Py_DecRef(ptr %function)
  ret ptr %forwarded
mark:
  %written = extractvalue %Function %fields, 3
  %is.marked = call i1 @mark_written(ptr %objects, i64 %count, i64 %written)
  br i1 %is.marked, label %go, label %raised
raised:
  call void @leave(ptr %bucket)
  ret ptr null
go:  ; The GIL is released for CUDA too, since a launch waits while the driver's queue is full.
  %results.at = getelementptr %Entry, ptr %entry, i64 0, i32 8
  %results = load i64, ptr %results.at
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @launch(ptr %entry, ptr %key, ptr %handles)
  call void @leave(ptr %bucket)
  call void @PyEval_RestoreThread(ptr %thread)
  %is.done = icmp eq i32 %status, 0
  br i1 %is.done, label %done, label %python
done:
  %delivered = call ptr @deliver(ptr %handles, i64 %results)
  ret ptr %delivered
python:
  %reason = phi i32 [IS_DECLINED, %missing], [%status, %go]
  %on.miss = extractvalue %Function %fields, 2
  %answer = call ptr @ask_python(ptr %on.miss, ptr %key, i32 %reason, ptr %objects, i64 %count)
  ret ptr %answer
otherwise:
  %general = extractvalue %Function %fields, 1
  %result = call ptr @PyObject_Vectorcall(ptr %general, ptr %objects, i64 %count, ptr %keywords)
  ret ptr %result
}
