; The CPU's native runner. It needs table.ll and pool.ll.
;
; The table begins with the pool. A launch's two numbers are the most threads that it can keep busy, and the most
; chunks that its work is worth cutting into. The stream is a %Team, or null for the pool's own workers.

%Team = type { i64, ptr, ptr }  ; size, and GOMP_parallel and omp_get_thread_num if its threads are OpenMP's
%Counts = type { i64, i64 }     ; the most threads by default, and the count that the user has set, or 0
%Call = type { %Job, %Arguments }

declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; Each thread gets the same number of chunks, from 1 to 8.
define private i64 @chunk_size(i64 %work, i64 %most.chunks, i64 %threads) nounwind {
  %worthwhile = udiv i64 %most.chunks, %threads
  %capped = call i64 @llvm.smin.i64(i64 %worthwhile, i64 8)
  %each = call i64 @llvm.smax.i64(i64 %capped, i64 1)
  %chunks = mul i64 %each, %threads
  %less = sub i64 %work, 1
  %whole = udiv i64 %less, %chunks
  %size = add i64 %whole, 1
  ret i64 %size
}

define i32 @run(ptr %table, ptr %stream, ptr %buffers) nounwind {
entry:
  %job = alloca %Call
  %arguments = getelementptr %Call, ptr %job, i64 0, i32 1
  %header = load %Table, ptr %table
  %pool = extractvalue %Table %header, 0
  %count = extractvalue %Table %header, 1
  %first = getelementptr %Table, ptr %table, i64 1
  %counts.at = call ptr @field(ptr %pool, i64 7)
  %counts = load %Counts, ptr %counts.at
  %default = extractvalue %Counts %counts, 0
  %set = extractvalue %Counts %counts, 1
  %own.team = insertvalue %Team zeroinitializer, i64 %default, 0
  %has.team = icmp ne ptr %stream, null
  br i1 %has.team, label %read.team, label %begin
read.team:
  %given.team = load %Team, ptr %stream
  br label %begin
begin:
  %team = phi %Team [%own.team, %entry], [%given.team, %read.team]
  %size = extractvalue %Team %team, 0
  %parallel = extractvalue %Team %team, 1
  %thread_number = extractvalue %Team %team, 2
  %is.set = icmp ne i64 %set, 0
  %allowed = select i1 %is.set, i64 %set, i64 %size
  br label %each
each:
  %launch = phi ptr [%first, %begin], [%next, %alone], [%next, %workers], [%next, %openmp]
  %index = phi i64 [0, %begin], [%index.next, %alone], [%index.next, %workers], [%index.next, %openmp]
  %index.next = add i64 %index, 1
  %more = icmp slt i64 %index, %count
  br i1 %more, label %take, label %done
take:
  %next = call ptr @bind(ptr %launch, ptr %buffers, ptr %arguments)
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %work = extractvalue %Launch %fields, 1
  %useful = extractvalue %Launch %fields, 2
  %threads = call i64 @llvm.smin.i64(i64 %useful, i64 %allowed)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %share, label %alone
alone:
  call void @compute(ptr %kernel, i64 0, i64 %work, ptr %arguments)
  br label %each
share:
  %most.chunks = extractvalue %Launch %fields, 3
  %chunk = call i64 @chunk_size(i64 %work, i64 %most.chunks, i64 %threads)
  %with.kernel = insertvalue %Job undef, ptr %kernel, 0
  %with.work = insertvalue %Job %with.kernel, i64 %work, 1
  %with.threads = insertvalue %Job %with.work, i64 %threads, 2
  %whole = insertvalue %Job %with.threads, i64 %chunk, 3
  store %Job %whole, ptr %job
  %has.openmp = icmp ne ptr %parallel, null
  br i1 %has.openmp, label %openmp, label %workers
workers:
  call void @run_on_workers(ptr %pool, ptr %job)
  br label %each
openmp:  ; The whole team is gathered, since GNU OpenMP ends the threads that a smaller one leaves out.
  %gathered = call i64 @llvm.smax.i64(i64 %threads, i64 %size)
  %narrow = trunc i64 %gathered to i32
  call void @run_on_team(ptr %pool, ptr %parallel, ptr %thread_number, i32 %narrow, ptr %job)
  br label %each
done:
  ret i32 0
}
