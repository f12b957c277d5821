; CUDA's native runner. It needs table.ll, and returns the driver's status.
;
; The table begins with a %Driver. A launch's two numbers are its group's threads and its bytes of shared memory.

; cuCtxGetCurrent, Push and Pop, cuLaunchKernelEx, the context, and 1 if kernels may start early
%Driver = type { ptr, ptr, ptr, ptr, ptr, i64 }
%Config = type { [7 x i32], ptr, ptr, i32 }  ; a CUlaunchConfig: the sizes, the stream, the attributes and their count

; A CUlaunchAttribute that switches on CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
@early.start = private constant [9 x i64] [i64 6, i64 1, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0]

define private i32 @launch_all(ptr %table, ptr %stream, ptr %buffers) nounwind {
entry:
  %config.at = alloca %Config
  %arguments = alloca %Arguments
  %pointers = alloca %Arguments  ; the driver takes a pointer to each argument
  %header = load %Table, ptr %table
  %driver = extractvalue %Table %header, 0
  %count = extractvalue %Table %header, 1
  %start = call ptr @field(ptr %driver, i64 3)
  %first = getelementptr %Table, ptr %table, i64 1
  %starts.early = call ptr @field(ptr %driver, i64 5)
  %attributes = ptrtoint ptr %starts.early to i32
  %streamed = insertvalue %Config { [7 x i32] [i32 1, i32 1, i32 1, i32 1, i32 1, i32 1, i32 0], ptr null, ptr @early.start, i32 0 }, ptr %stream, 1
  %blank = insertvalue %Config %streamed, i32 %attributes, 3
  br label %each
each:
  %launch = phi ptr [%first, %entry], [%next, %go]
  %index = phi i64 [0, %entry], [%index.next, %go]
  %index.next = add i64 %index, 1
  %more = icmp slt i64 %index, %count
  br i1 %more, label %take, label %done
take:
  %next = call ptr @bind(ptr %launch, ptr %buffers, ptr %arguments)
  %fields = load %Launch, ptr %launch
  %arrays = extractvalue %Launch %fields, 4
  %integers = extractvalue %Launch %fields, 5
  %total = add i64 %arrays, %integers
  br label %point
point:
  %place = phi i64 [0, %take], [%place.next, %point]
  %argument.at = getelementptr i64, ptr %arguments, i64 %place
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %place
  store ptr %argument.at, ptr %pointer.at
  %place.next = add i64 %place, 1
  %more.places = icmp slt i64 %place.next, %total
  br i1 %more.places, label %point, label %go
go:
  %kernel = extractvalue %Launch %fields, 0
  %wide.groups = extractvalue %Launch %fields, 1
  %wide.threads = extractvalue %Launch %fields, 2
  %wide.shared = extractvalue %Launch %fields, 3
  %groups = trunc i64 %wide.groups to i32
  %threads = trunc i64 %wide.threads to i32
  %shared = trunc i64 %wide.shared to i32
  %with.groups = insertvalue %Config %blank, i32 %groups, 0, 0
  %with.threads = insertvalue %Config %with.groups, i32 %threads, 0, 3
  %config = insertvalue %Config %with.threads, i32 %shared, 0, 6
  store %Config %config, ptr %config.at
  %status = call i32 %start(ptr %config.at, ptr %kernel, ptr %pointers, ptr null)
  %has.started = icmp eq i32 %status, 0
  br i1 %has.started, label %each, label %failed
done:
  ret i32 0
failed:
  ret i32 %status
}

; The context is selected only where it is not current, as on autograd's threads, which begin with none.
define i32 @run(ptr %table, ptr %stream, ptr %buffers) nounwind {
entry:
  %current.at = alloca ptr
  store ptr null, ptr %current.at
  %driver.at = load ptr, ptr %table
  %driver = load %Driver, ptr %driver.at
  %get = extractvalue %Driver %driver, 0
  %push = extractvalue %Driver %driver, 1
  %pop = extractvalue %Driver %driver, 2
  %context = extractvalue %Driver %driver, 4
  call i32 %get(ptr %current.at)
  %current = load ptr, ptr %current.at
  %is.current = icmp eq ptr %current, %context
  br i1 %is.current, label %direct, label %select
direct:
  %status = call i32 @launch_all(ptr %table, ptr %stream, ptr %buffers)
  ret i32 %status
select:
  %pushed = call i32 %push(ptr %context)
  %is.selected = icmp eq i32 %pushed, 0
  br i1 %is.selected, label %selected, label %refused
selected:
  %later.status = call i32 @launch_all(ptr %table, ptr %stream, ptr %buffers)
  call i32 %pop(ptr %current.at)
  ret i32 %later.status
refused:
  ret i32 %pushed
}
