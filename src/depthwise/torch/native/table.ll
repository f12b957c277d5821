; The table from keys to entries, and the launch of an entry. It needs keys.ll, and `table.py` fills it.
;
; Readers take no lock. One counts itself among a bucket's users while it holds an entry of that bucket, and an entry
; that was taken out is freed only once its bucket has been seen with no users.

%Bucket = type { i64, [WAYS x ptr] }  ; the users, and the entries
%Entry = type {
  ptr, ptr,       ; the key, and a Python function that makes the call; if it has one, it has no other fields
  ptr, ptr,       ; the native runner, and its table
  ptr, i64, i64,  ; the function that gives the stream, or null on the CPU, and the device's type and index
  i64,            ; how many more calls it takes before Python may find a faster runner; 0 for no limit
  i64, i64, ptr,  ; the number of results, the same with any workspace, and a %Form for each of those
  i64, ptr,       ; the number of the runner's buffers, and the place of each among the key's addresses
  %Hazard
}
; Two places, and the start and length of a range. If the first address less the second is in it, Python makes the call.
%Hazard = type { i64, i64, i64, i64 }
%Form = type { i64, i64, ptr, ptr }  ; the rank, type, sizes and strides
%Handles = type [32 x ptr]

@buckets = global ptr null
@teams = global ptr null  ; for each number of PyTorch's threads, the CPU runner's %Team, or null until Python has met it

declare i32 @aoti_torch_empty_strided(i64, ptr, ptr, i32, i32, i32, ptr)
declare i32 @aoti_torch_delete_tensor_object(ptr)
declare i32 @torch_get_num_threads(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @llvm.umin.i32(i32, i32)

define void @place(ptr %slot, ptr %entry) nounwind {
  store atomic ptr %entry, ptr %slot seq_cst, align 8
  fence seq_cst
  ret void
}

define private ptr @enter(ptr %key) nounwind {
  %hash = load i64, ptr %key
  %index = lshr i64 %hash, HASH_SHIFT
  %buckets = load ptr, ptr @buckets
  %bucket = getelementptr %Bucket, ptr %buckets, i64 %index
  atomicrmw add ptr %bucket, i64 1 seq_cst
  ret ptr %bucket
}

define private void @leave(ptr %bucket) nounwind {
  atomicrmw sub ptr %bucket, i64 1 seq_cst
  ret void
}

; Returns the key's entry, or null.
define private ptr @find(ptr %bucket, ptr %key) nounwind {
start:
  %bytes = call i64 @key_bytes(ptr %key)
  br label %each
each:
  %way = phi i64 [0, %start], [%way.next, %next]
  %slot = getelementptr %Bucket, ptr %bucket, i64 0, i32 1, i64 %way
  %entry = load atomic ptr, ptr %slot seq_cst, align 8
  %is.free = icmp eq ptr %entry, null
  br i1 %is.free, label %next, label %measure
measure:
  %other = load ptr, ptr %entry
  %other.bytes = call i64 @key_bytes(ptr %other)
  %is.as.long = icmp eq i64 %other.bytes, %bytes
  br i1 %is.as.long, label %compare, label %next
compare:
  %order = call i32 @memcmp(ptr %other, ptr %key, i64 %bytes)
  %is.same = icmp eq i32 %order, 0
  br i1 %is.same, label %found, label %next
next:
  %way.next = add i64 %way, 1
  %more = icmp ult i64 %way.next, WAYS
  br i1 %more, label %each, label %missing
found:
  ret ptr %entry
missing:
  ret ptr null
}

define private ptr @python_function_of(ptr %entry) nounwind {
  %function.at = getelementptr %Entry, ptr %entry, i64 0, i32 1
  %function = load ptr, ptr %function.at
  ret ptr %function
}

define private void @delete_tensors(ptr %handles, i64 %first, i64 %end) nounwind {
start:
  br label %each
each:
  %index = phi i64 [%first, %start], [%index.next, %delete]
  %more = icmp slt i64 %index, %end
  br i1 %more, label %delete, label %done
delete:
  %handle.at = getelementptr ptr, ptr %handles, i64 %index
  %handle = load ptr, ptr %handle.at
  call i32 @aoti_torch_delete_tensor_object(ptr %handle)
  %index.next = add i64 %index, 1
  br label %each
done:
  ret void
}

define private i1 @is_safe(ptr %entry, ptr %key) nounwind {
  %hazard.at = getelementptr %Entry, ptr %entry, i64 0, i32 13
  %hazard = load %Hazard, ptr %hazard.at
  %first.place = extractvalue %Hazard %hazard, 0
  %second.place = extractvalue %Hazard %hazard, 1
  %start = extractvalue %Hazard %hazard, 2
  %length = extractvalue %Hazard %hazard, 3
  %first.at = getelementptr %Key, ptr %key, i64 0, i32 4, i64 %first.place
  %second.at = getelementptr %Key, ptr %key, i64 0, i32 4, i64 %second.place
  %first = load i64, ptr %first.at
  %second = load i64, ptr %second.at
  %distance = sub i64 %first, %second
  %past.start = sub i64 %distance, %start
  %is.safe = icmp uge i64 %past.start, %length
  ret i1 %is.safe
}

; Writes the current CUDA stream, or the team of PyTorch's CPU threads. Returns whether there is one.
define private i1 @find_stream(ptr %entry, ptr %stream.at) nounwind {
start:
  %threads.at = alloca i32
  %fields = load %Entry, ptr %entry
  %current = extractvalue %Entry %fields, 4
  %is.cpu = icmp eq ptr %current, null
  br i1 %is.cpu, label %cpu, label %cuda
cuda:
  %wide.device = extractvalue %Entry %fields, 6
  %device = trunc i64 %wide.device to i32
  %status = call i32 %current(i32 %device, ptr %stream.at)
  %has.stream = icmp eq i32 %status, 0
  ret i1 %has.stream
cpu:
  store i32 0, ptr %threads.at
  call i32 @torch_get_num_threads(ptr %threads.at)
  %threads = load i32, ptr %threads.at
  %capped = call i32 @llvm.umin.i32(i32 %threads, i32 MAX_THREADS)
  %teams = load ptr, ptr @teams
  %team.at = getelementptr ptr, ptr %teams, i32 %capped
  %team = load atomic ptr, ptr %team.at acquire, align 8
  store ptr %team, ptr %stream.at
  %has.team = icmp ne ptr %team, null
  ret i1 %has.team
}

; Allocates the results and any workspace, and writes their addresses. Returns whether there was memory for all.
define private i1 @allocate(ptr %entry, ptr %handles, ptr %addresses) nounwind {
start:
  %fields = load %Entry, ptr %entry
  %wide.type = extractvalue %Entry %fields, 5
  %wide.device = extractvalue %Entry %fields, 6
  %count = extractvalue %Entry %fields, 9
  %forms = extractvalue %Entry %fields, 10
  %type = trunc i64 %wide.type to i32
  %device = trunc i64 %wide.device to i32
  br label %each
each:
  %index = phi i64 [0, %start], [%index.next, %keep]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %make, label %done
make:
  %form.at = getelementptr %Form, ptr %forms, i64 %index
  %form = load %Form, ptr %form.at
  %rank = extractvalue %Form %form, 0
  %wide.dtype = extractvalue %Form %form, 1
  %sizes = extractvalue %Form %form, 2
  %strides = extractvalue %Form %form, 3
  %dtype = trunc i64 %wide.dtype to i32
  %handle.at = getelementptr ptr, ptr %handles, i64 %index
  %status = call i32 @aoti_torch_empty_strided(i64 %rank, ptr %sizes, ptr %strides, i32 %dtype, i32 %type, i32 %device, ptr %handle.at)
  %is.made = icmp eq i32 %status, 0
  br i1 %is.made, label %keep, label %failed
keep:
  %handle = load ptr, ptr %handle.at
  %address.at = getelementptr ptr, ptr %addresses, i64 %index
  call i32 @aoti_torch_get_data_ptr(ptr %handle, ptr %address.at)
  %index.next = add i64 %index, 1
  br label %each
done:
  ret i1 true
failed:
  call void @delete_tensors(ptr %handles, i64 0, i64 %index)
  ret i1 false
}

; Makes the call, and returns 0 with the results in `handles`. Any other status leaves no tensor behind: a positive one
; is the runner's, and a negative one asks Python to make the call.
define private i32 @launch(ptr %entry, ptr %key, ptr %handles) nounwind {
start:
  %stream.at = alloca ptr
  %buffers = alloca [64 x ptr]
  %left.at = getelementptr %Entry, ptr %entry, i64 0, i32 7
  %left = load atomic i64, ptr %left.at monotonic, align 8
  %is.counted = icmp sgt i64 %left, 0
  br i1 %is.counted, label %count, label %prepare
count:
  %was.left = atomicrmw sub ptr %left.at, i64 1 monotonic
  %is.hot = icmp eq i64 %was.left, 1
  br i1 %is.hot, label %hot, label %prepare
prepare:
  %has.stream = call i1 @find_stream(ptr %entry, ptr %stream.at)
  %is.safe = call i1 @is_safe(ptr %entry, ptr %key)
  %is.ready = and i1 %has.stream, %is.safe
  br i1 %is.ready, label %make, label %declined
make:
  %tensors.at = getelementptr %Key, ptr %key, i64 0, i32 3
  %tensors = load i64, ptr %tensors.at
  %after.tensors = getelementptr %Key, ptr %key, i64 0, i32 4, i64 %tensors
  %has.memory = call i1 @allocate(ptr %entry, ptr %handles, ptr %after.tensors)
  br i1 %has.memory, label %read, label %declined
read:
  %fields = load %Entry, ptr %entry
  %buffer.count = extractvalue %Entry %fields, 11
  %places = extractvalue %Entry %fields, 12
  br label %each
each:
  %index = phi i64 [0, %read], [%index.next, %take]
  %more = icmp slt i64 %index, %buffer.count
  br i1 %more, label %take, label %go
take:
  %place.at = getelementptr i64, ptr %places, i64 %index
  %place = load i64, ptr %place.at
  %address.at = getelementptr %Key, ptr %key, i64 0, i32 4, i64 %place
  %address = load ptr, ptr %address.at
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %index
  store ptr %address, ptr %buffer.at
  %index.next = add i64 %index, 1
  br label %each
go:
  %run = extractvalue %Entry %fields, 2
  %table = extractvalue %Entry %fields, 3
  %results = extractvalue %Entry %fields, 8
  %made = extractvalue %Entry %fields, 9
  %stream = load ptr, ptr %stream.at
  %status = call i32 %run(ptr %table, ptr %stream, ptr %buffers)
  %has.started = icmp eq i32 %status, 0
  %kept = select i1 %has.started, i64 %results, i64 0
  call void @delete_tensors(ptr %handles, i64 %kept, i64 %made)
  ret i32 %status
hot:
  ret i32 IS_HOT
declined:
  ret i32 IS_DECLINED
}
