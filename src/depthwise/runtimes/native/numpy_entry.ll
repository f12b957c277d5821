; A Python function of (x, out) that checks two NumPy arrays against a record, and calls the CPU's runner on them.
; It gives the result, or None if they differ from the record. HEADER stands for the size of an object's header.

%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; NumPy's: data, rank, shape, strides, base, dtype, flags
%Form = type { i64, [5 x i64], [5 x i64] }           ; rank, shape, strides
%Record = type {
  ptr, ptr, ptr, ptr,  ; PyEval_SaveThread, PyEval_RestoreThread, Py_IncRef, PyObject_CallNoArgs
  ptr, ptr,            ; the runner, and its table
  ptr, ptr, ptr, ptr,  ; None, ndarray, the dtype, and a function that makes a result
  i64,                 ; an element's size, less one
  i64, i64, i64,       ; the distances from x to y at which they meet, and whether they may be one array
  %Form, %Form
}

define private ptr @data(ptr %object) nounwind {
  %array = getelementptr i8, ptr %object, i64 HEADER
  %data = load ptr, ptr %array
  ret ptr %data
}

define private ptr @field(ptr %record, i64 %index) nounwind {
  %at = getelementptr ptr, ptr %record, i64 %index
  %field = load ptr, ptr %at
  ret ptr %field
}

; Whether an object is exactly an ndarray, of the record's dtype and this form, and has all these flags.
define private i1 @fits(ptr %record, ptr %object, ptr %form, i32 %needed) nounwind {
entry:
  %array = getelementptr i8, ptr %object, i64 HEADER
  %class = call ptr @field(ptr %array, i64 -1)
  %ndarray = call ptr @field(ptr %record, i64 7)
  %is.array = icmp eq ptr %class, %ndarray
  br i1 %is.array, label %compare, label %differs
compare:
  %fields = load %Array, ptr %array
  %data = extractvalue %Array %fields, 0
  %narrow.rank = extractvalue %Array %fields, 1
  %shape = extractvalue %Array %fields, 2
  %strides = extractvalue %Array %fields, 3
  %dtype = extractvalue %Array %fields, 5
  %flags = extractvalue %Array %fields, 6
  %own.dtype = call ptr @field(ptr %record, i64 8)
  %same.dtype = icmp eq ptr %dtype, %own.dtype
  %rank = sext i32 %narrow.rank to i64
  %own.rank = load i64, ptr %form
  %same.rank = icmp eq i64 %rank, %own.rank
  %present = and i32 %flags, %needed
  %has.flags = icmp eq i32 %present, %needed
  %mask.at = getelementptr %Record, ptr %record, i64 0, i32 10
  %mask = load i64, ptr %mask.at
  %address = ptrtoint ptr %data to i64
  %odd = and i64 %address, %mask
  %is.aligned = icmp eq i64 %odd, 0
  %same = and i1 %same.dtype, %same.rank
  %usable = and i1 %has.flags, %is.aligned
  %alike = and i1 %same, %usable
  br i1 %alike, label %look, label %differs
look:
  %axis = phi i64 [0, %compare], [%axis.next, %measure]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %measure, label %agrees
measure:
  %size.at = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size.at
  %own.size.at = getelementptr %Form, ptr %form, i64 0, i32 1, i64 %axis
  %own.size = load i64, ptr %own.size.at
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.at
  %own.stride.at = getelementptr %Form, ptr %form, i64 0, i32 2, i64 %axis
  %own.stride = load i64, ptr %own.stride.at
  %same.size = icmp eq i64 %size, %own.size
  %same.stride = icmp eq i64 %stride, %own.stride
  %same.axis = and i1 %same.size, %same.stride
  %axis.next = add i64 %axis, 1
  br i1 %same.axis, label %look, label %differs
agrees:
  ret i1 true
differs:
  ret i1 false
}

define ptr @call(ptr %self, ptr %arguments, i64 %count) nounwind {
entry:
  %buffers = alloca [2 x ptr]
  %record = call ptr @data(ptr %self)
  %keep = call ptr @field(ptr %record, i64 2)
  %none = call ptr @field(ptr %record, i64 6)
  %has.both = icmp eq i64 %count, 2
  br i1 %has.both, label %check.x, label %decline
check.x:
  %x = call ptr @field(ptr %arguments, i64 0)
  %out = call ptr @field(ptr %arguments, i64 1)
  %x.form = getelementptr %Record, ptr %record, i64 0, i32 14
  %x.fits = call i1 @fits(ptr %record, ptr %x, ptr %x.form, i32 0)
  br i1 %x.fits, label %choose, label %decline
choose:
  %x.data = call ptr @data(ptr %x)
  %lacks.out = icmp eq ptr %out, %none
  br i1 %lacks.out, label %make, label %check.out
make:
  %invoke = call ptr @field(ptr %record, i64 3)
  %maker = call ptr @field(ptr %record, i64 9)
  %made = call ptr %invoke(ptr %maker)
  %raised = icmp eq ptr %made, null
  br i1 %raised, label %fail, label %run
check.out:
  %y.form = getelementptr %Record, ptr %record, i64 0, i32 15
  %out.fits = call i1 @fits(ptr %record, ptr %out, ptr %y.form, i32 1024)  ; NPY_ARRAY_WRITEABLE
  br i1 %out.fits, label %check.overlap, label %decline
check.overlap:
  %out.data = call ptr @data(ptr %out)
  %from = ptrtoint ptr %x.data to i64
  %to = ptrtoint ptr %out.data to i64
  %distance = sub i64 %to, %from
  %zone.at = getelementptr %Record, ptr %record, i64 0, i32 11
  %zone = load [3 x i64], ptr %zone.at
  %start = extractvalue [3 x i64] %zone, 0
  %stop = extractvalue [3 x i64] %zone, 1
  %elementwise = extractvalue [3 x i64] %zone, 2
  %before = icmp slt i64 %distance, %start
  %after = icmp sge i64 %distance, %stop
  %apart = or i1 %before, %after
  %is.one = icmp eq i64 %distance, 0
  %may.be.one = icmp ne i64 %elementwise, 0
  %in.place = and i1 %is.one, %may.be.one
  %safe = or i1 %apart, %in.place
  br i1 %safe, label %borrow, label %decline
borrow:
  call void %keep(ptr %out)
  br label %run
run:
  %y = phi ptr [%made, %make], [%out, %borrow]
  %y.data = call ptr @data(ptr %y)
  store ptr %x.data, ptr %buffers
  %y.at = getelementptr ptr, ptr %buffers, i64 1
  store ptr %y.data, ptr %y.at
  %release = call ptr @field(ptr %record, i64 0)
  %regain = call ptr @field(ptr %record, i64 1)
  %runner = call ptr @field(ptr %record, i64 4)
  %table = call ptr @field(ptr %record, i64 5)
  %thread = call ptr %release()
  call i32 %runner(ptr %table, ptr null, ptr %buffers)
  call void %regain(ptr %thread)
  ret ptr %y
decline:
  call void %keep(ptr %none)
  ret ptr %none
fail:
  ret ptr null
}
