; The thread pool. It needs the architecture's own file, which defines @pause and @compute.
;
; Each thread owns a share of a job's work, so that it meets the same data at every call. It claims
; that share in chunks, then helps with the others'. Thread 0 is the caller.
;
; Every kernel is called through @compute, so that no result depends on the floating-point mode of the
; thread that ran it: subnormal numbers are kept, and rounding is to nearest.

%Job = type { ptr, i64, i64, i64 }            ; kernel, work, threads, chunk; then the kernel's arguments
%Pool = type { i64, ptr, ptr, ptr, i64, %Starter, [0 x %Thread] }  ; busy, sleep, wake, yield, spins
%Starter = type { ptr, ptr, ptr, i64, [7 x i64] }  ; start a thread, allocate a lock, the runner's counts, workers
%Thread = type { i64, ptr, ptr, ptr, [12 x i64], i64, i64, [14 x i64] }  ; state, lock, pool, job; next, stop
%Visit = type { ptr, ptr, ptr }               ; pool, job, omp_get_thread_num
; A worker's state: 0 idle, 1 asked to help, 2 helping, 3 asleep on its lock.

define private void @work(ptr %pool, ptr %job, i64 %self) nounwind {
entry:
  %kernel = load ptr, ptr %job, align 1
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %threads = load i64, ptr %threads.at, align 1
  %chunk.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %chunk = load i64, ptr %chunk.at, align 1
  %arguments = getelementptr %Job, ptr %job, i64 1
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%visited.next, %exhausted]
  %unwrapped = add i64 %self, %visited
  %owner = urem i64 %unwrapped, %threads
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %owner, i32 5
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %owner, i32 6
  %stop = load i64, ptr %stop.at
  br label %look
look:
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %worth_claiming = icmp slt i64 %seen, %stop
  br i1 %worth_claiming, label %claim, label %exhausted
claim:
  %begin = atomicrmw add ptr %next.at, i64 %chunk monotonic
  %claimed = icmp slt i64 %begin, %stop
  br i1 %claimed, label %compute, label %exhausted
compute:
  %full = add i64 %begin, %chunk
  %fits = icmp slt i64 %full, %stop
  %end = select i1 %fits, i64 %full, i64 %stop
  call void @compute(ptr %kernel, i64 %begin, i64 %end, ptr %arguments)
  br label %look
exhausted:
  %visited.next = add i64 %visited, 1
  %more = icmp slt i64 %visited.next, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}

define private void @serve(ptr %thread) nounwind {
entry:
  %lock.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %lock = load ptr, ptr %lock.at
  %pool.at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %job.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %sleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %sleep = load ptr, ptr %sleep.at
  %spins.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %spins = load i64, ptr %spins.at
  %first = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %first.address = ptrtoint ptr %first to i64
  %address = ptrtoint ptr %thread to i64
  %distance = sub i64 %address, %first.address
  %self = udiv i64 %distance, 256
  br label %spin
spin:
  %spun = phi i64 [0, %entry], [%spun.next, %idle], [0, %accept], [0, %help], [0, %tire], [0, %rest]
  %state = load atomic i64, ptr %thread monotonic, align 8
  %asked = icmp eq i64 %state, 1
  br i1 %asked, label %accept, label %idle
idle:
  call void @pause()
  %spun.next = add i64 %spun, 1
  %patient = icmp slt i64 %spun.next, %spins
  br i1 %patient, label %spin, label %tire
tire:
  %dozing = cmpxchg ptr %thread, i64 0, i64 3 acq_rel monotonic
  %dozed = extractvalue { i64, i1 } %dozing, 1
  br i1 %dozed, label %rest, label %spin
rest:
  call i32 %sleep(ptr %lock, i32 1)
  br label %spin
accept:
  %accepting = cmpxchg ptr %thread, i64 1, i64 2 acquire monotonic
  %accepted = extractvalue { i64, i1 } %accepting, 1
  br i1 %accepted, label %help, label %spin
help:
  %job = load ptr, ptr %job.at
  call void @work(ptr %pool, ptr %job, i64 %self)
  store atomic i64 0, ptr %thread release, align 8
  br label %spin
}

; Does all of a job's work on the calling thread.
define private void @run_alone(ptr %job) nounwind {
  %fields = load %Job, ptr %job, align 1
  %kernel = extractvalue %Job %fields, 0
  %work = extractvalue %Job %fields, 1
  %arguments = getelementptr %Job, ptr %job, i64 1
  call void @compute(ptr %kernel, i64 0, i64 %work, ptr %arguments)
  ret void
}

; Takes the pool and shares the work out. If another caller has the pool, does all the work and returns false.
define private i1 @begin(ptr %pool, ptr %job) nounwind {
entry:
  %work.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %work = load i64, ptr %work.at, align 1
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %threads = load i64, ptr %threads.at, align 1
  %taking = cmpxchg ptr %pool, i64 0, i64 1 acquire monotonic
  %taken = extractvalue { i64, i1 } %taking, 1
  br i1 %taken, label %share, label %alone
alone:
  call void @run_alone(ptr %job)
  ret i1 false
share:
  %owner = phi i64 [0, %entry], [%owner.next, %share]
  %begin = phi i64 [0, %entry], [%stop, %share]
  %owner.next = add i64 %owner, 1
  %scaled = mul i64 %work, %owner.next
  %stop = udiv i64 %scaled, %threads
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %owner, i32 5
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %owner, i32 6
  store atomic i64 %begin, ptr %next.at monotonic, align 8
  store i64 %stop, ptr %stop.at
  %more.shares = icmp slt i64 %owner.next, %threads
  br i1 %more.shares, label %share, label %shared
shared:
  ret i1 true
}

; Starts the workers that are missing. If the system refuses one, the others take over its share of each job.
define private void @grow(ptr %pool, i64 %threads) nounwind {
entry:
  %starter.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %workers.at = getelementptr %Starter, ptr %starter.at, i64 0, i32 3
  br label %count
count:
  %workers = load i64, ptr %workers.at
  %number = add i64 %workers, 1
  %is.missing = icmp slt i64 %number, %threads
  br i1 %is.missing, label %prepare, label %done
prepare:
  %thread = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %number
  %lock.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %earlier = load ptr, ptr %lock.at
  %has.lock = icmp ne ptr %earlier, null
  br i1 %has.lock, label %start, label %allocate
allocate:
  %allocate.at = getelementptr %Starter, ptr %starter.at, i64 0, i32 1
  %allocate_lock = load ptr, ptr %allocate.at
  %lock = call ptr %allocate_lock()
  %is.allocated = icmp ne ptr %lock, null
  br i1 %is.allocated, label %hold, label %done
hold:                                         ; a worker sleeps by taking its lock, and is woken by its release
  %sleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %sleep = load ptr, ptr %sleep.at
  call i32 %sleep(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.at
  br label %start
start:
  %pool.at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  store ptr %pool, ptr %pool.at
  %start_thread = load ptr, ptr %starter.at
  %identity = call i32 %start_thread(ptr @serve, ptr %thread)
  %has.started = icmp ne i32 %identity, -1
  br i1 %has.started, label %started, label %done
started:
  store i64 %number, ptr %workers.at
  br label %count
done:
  ret void
}

define void @run_on_workers(ptr %pool, ptr %job) nounwind {
entry:
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %threads = load i64, ptr %threads.at, align 1
  %begun = call i1 @begin(ptr %pool, ptr %job)
  br i1 %begun, label %grow, label %leave
grow:
  call void @grow(ptr %pool, i64 %threads)
  br label %ask
ask:
  %helper = phi i64 [1, %grow], [%helper.next, %asked]
  %thread = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %helper
  %job.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  store ptr %job, ptr %job.at
  %was = atomicrmw xchg ptr %thread, i64 1 acq_rel
  %asleep = icmp eq i64 %was, 3
  br i1 %asleep, label %rouse, label %asked
rouse:
  %wake.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %wake = load ptr, ptr %wake.at
  %lock.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %lock = load ptr, ptr %lock.at
  call void %wake(ptr %lock)
  br label %asked
asked:
  %helper.next = add i64 %helper, 1
  %more.helpers = icmp slt i64 %helper.next, %threads
  br i1 %more.helpers, label %ask, label %own
own:
  call void @work(ptr %pool, ptr %job, i64 0)
  br label %dismiss
dismiss:                                      ; a worker that has not started is not waited for
  %worker = phi i64 [1, %own], [%worker.next, %finished]
  %state.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %worker
  cmpxchg ptr %state.at, i64 1, i64 0 acquire acquire
  br label %wait
wait:
  %waited = phi i64 [0, %dismiss], [%waited.next, %pause], [%waited.next, %yield]
  %state = load atomic i64, ptr %state.at acquire, align 8
  %helping = icmp eq i64 %state, 2
  br i1 %helping, label %pause, label %finished
pause:
  call void @pause()
  %waited.next = add i64 %waited, 1
  %patient = icmp slt i64 %waited.next, 2000
  br i1 %patient, label %wait, label %yield
yield:                                        ; the worker may be waiting for this very core
  %yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %give_way = load ptr, ptr %yield.at
  call i32 %give_way()
  br label %wait
finished:
  %worker.next = add i64 %worker, 1
  %more.workers = icmp slt i64 %worker.next, %threads
  br i1 %more.workers, label %dismiss, label %done
done:
  store atomic i64 0, ptr %pool release, align 8
  br label %leave
leave:
  ret void
}

define private void @join(ptr %visit) nounwind {
entry:
  %fields = load %Visit, ptr %visit
  %pool = extractvalue %Visit %fields, 0
  %job = extractvalue %Visit %fields, 1
  %thread_number = extractvalue %Visit %fields, 2
  %number = call i32 %thread_number()
  %self = zext i32 %number to i64
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %threads = load i64, ptr %threads.at, align 1
  %needed = icmp slt i64 %self, %threads
  br i1 %needed, label %help, label %leave
help:
  call void @work(ptr %pool, ptr %job, i64 %self)
  br label %leave
leave:
  ret void
}

; As @run_on_workers, but an OpenMP team of `size` threads stands in for the workers.
define private void @run_on_team(ptr %pool, ptr %parallel, ptr %thread_number, i32 %size, ptr %job) nounwind {
entry:
  %visit = alloca %Visit
  %begun = call i1 @begin(ptr %pool, ptr %job)
  br i1 %begun, label %gather, label %leave
gather:
  %with.pool = insertvalue %Visit undef, ptr %pool, 0
  %with.job = insertvalue %Visit %with.pool, ptr %job, 1
  %fields = insertvalue %Visit %with.job, ptr %thread_number, 2
  store %Visit %fields, ptr %visit
  call void %parallel(ptr @join, ptr %visit, i32 %size, i32 0)
  store atomic i64 0, ptr %pool release, align 8
  br label %leave
leave:
  ret void
}
