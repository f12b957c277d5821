; A Python function of (stream, *addresses) that calls the runner beside it. Between a model's other operators, where
; nothing is in the processor's caches, the same call through ctypes costs more than a CUDA launch does.
; HEADER stands for the size of an object's header.

%Entry = type {
  ptr, ptr, ptr, ptr, ptr,  ; PyLong_AsLongLong, PyEval_SaveThread, PyEval_RestoreThread, PyObject_CallFunction, Py_IncRef
  ptr, ptr,                 ; None, and a function that raises the error for a status
  ptr, i64                  ; the table, and the number of Python arguments
}

define ptr @call(ptr %self, ptr %objects, i64 %given) nounwind {
entry:
  %numbers = alloca %Arguments  ; the stream, and then the addresses
  %format = alloca [2 x i8]
  %record.at = getelementptr i8, ptr %self, i64 HEADER
  %record = load ptr, ptr %record.at
  %none = call ptr @field(ptr %record, i64 5)
  %needed.at = getelementptr %Entry, ptr %record, i64 0, i32 8
  %needed = load i64, ptr %needed.at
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
  %more = icmp slt i64 %index.next, %given
  br i1 %more, label %read, label %launch
launch:  ; The GIL is released for CUDA too, since a launch waits while the driver's queue is full.
  %stream = load ptr, ptr %numbers
  %buffers = getelementptr i64, ptr %numbers, i64 1
  %table = call ptr @field(ptr %record, i64 7)
  %save = call ptr @field(ptr %record, i64 1)
  %restore = call ptr @field(ptr %record, i64 2)
  %thread = call ptr %save()
  %status = call i32 @run(ptr %table, ptr %stream, ptr %buffers)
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
  %raise = call ptr @field(ptr %record, i64 6)
  %nothing = call ptr (ptr, ptr, ...) %invoke(ptr %raise, ptr %format, i32 %reason)
  ret ptr %nothing
raised:
  ret ptr null
}
