; The key of a call: all that its cached launch assumes of the arguments, as 64-bit words.
;
; A key that grows too long is spoiled, and so is one of arguments that only Python can deal with.

%Key = type {
  i64, i64, [256 x i64],  ; the hash, the number of words, and the words
  i64, [64 x ptr]         ; how many tensors there are, and their addresses, which the results' will follow
}
; Where a TensorImpl has its dispatch keys, those that a plain tensor may have, and the one that it must have.
%Plain = type { i64, i64, i64 }
@plain = global %Plain zeroinitializer

declare i32 @aoti_torch_get_dim(ptr, ptr)
declare i32 @aoti_torch_get_sizes(ptr, ptr)
declare i32 @aoti_torch_get_strides(ptr, ptr)
declare i32 @aoti_torch_get_dtype(ptr, ptr)
declare i32 @aoti_torch_get_device_index(ptr, ptr)
declare i32 @aoti_torch_get_data_ptr(ptr, ptr)
declare i32 @aoti_torch_get_storage_offset(ptr, ptr)
declare i32 @aoti_torch_get_storage_size(ptr, ptr)
declare i64 @aoti_torch_dtype_element_size(i32)
declare ptr @torch.global_context()
declare i1 @torch.is_deterministic(ptr)
declare i64 @llvm.fshl.i64(i64, i64, i64)

define private void @put(ptr %key, i64 %word) nounwind {
entry:
  %length.at = getelementptr %Key, ptr %key, i64 0, i32 1
  %length = load i64, ptr %length.at
  %longer = add i64 %length, 1
  store i64 %longer, ptr %length.at
  %fits = icmp ult i64 %length, 256
  br i1 %fits, label %store, label %done
store:
  %word.at = getelementptr %Key, ptr %key, i64 0, i32 2, i64 %length
  store i64 %word, ptr %word.at
  %hash = load i64, ptr %key
  %turned = call i64 @llvm.fshl.i64(i64 %hash, i64 %hash, i64 23)
  %mixed = xor i64 %turned, %word
  %spread = mul i64 %mixed, -7046029254386353131
  store i64 %spread, ptr %key
  br label %done
done:
  ret void
}

define private void @spoil(ptr %key) nounwind {
  %length.at = getelementptr %Key, ptr %key, i64 0, i32 1
  store i64 257, ptr %length.at
  ret void
}

define private i1 @is_spoiled(ptr %key) nounwind {
  %length.at = getelementptr %Key, ptr %key, i64 0, i32 1
  %length = load i64, ptr %length.at
  %is.spoiled = icmp ugt i64 %length, 256
  ret i1 %is.spoiled
}

; The size of the part that is compared: the hash, the length and the words.
define private i64 @key_bytes(ptr %key) nounwind {
  %length.at = getelementptr %Key, ptr %key, i64 0, i32 1
  %length = load i64, ptr %length.at
  %words = add i64 %length, 2
  %bytes = mul i64 %words, 8
  ret i64 %bytes
}

; `owner` is a number that no other function's keys begin with.
define private void @begin(ptr %key, i64 %owner) nounwind {
  store [2 x i64] zeroinitializer, ptr %key
  %tensors.at = getelementptr %Key, ptr %key, i64 0, i32 3
  store i64 0, ptr %tensors.at
  call void @put(ptr %key, i64 %owner)
  %context = call ptr @torch.global_context()
  %is.deterministic = call i1 @torch.is_deterministic(ptr %context)
  %flag = zext i1 %is.deterministic to i64
  call void @put(ptr %key, i64 %flag)
  ret void
}

define private void @put_text(ptr %key, ptr %text, i64 %length) nounwind {
entry:
  call void @put(ptr %key, i64 %length)
  br label %each
each:
  %index = phi i64 [0, %entry], [%index.next, %take]
  %more = icmp slt i64 %index, %length
  br i1 %more, label %take, label %done
take:
  %byte.at = getelementptr i8, ptr %text, i64 %index
  %byte = load i8, ptr %byte.at
  %word = zext i8 %byte to i64
  call void @put(ptr %key, i64 %word)
  %index.next = add i64 %index, 1
  br label %each
done:
  ret void
}

; Adds the rank, sizes and strides. Returns the elements from the first to past the last, which are 0 if there are none.
define private i64 @put_axes(ptr %key, ptr %tensor) nounwind {
entry:
  %rank.at = alloca i64
  %sizes.at = alloca ptr
  %strides.at = alloca ptr
  %rank.status = call i32 @aoti_torch_get_dim(ptr %tensor, ptr %rank.at)
  %sizes.status = call i32 @aoti_torch_get_sizes(ptr %tensor, ptr %sizes.at)
  %strides.status = call i32 @aoti_torch_get_strides(ptr %tensor, ptr %strides.at)
  %either = or i32 %rank.status, %sizes.status
  %status = or i32 %either, %strides.status
  %is.known = icmp eq i32 %status, 0
  br i1 %is.known, label %read, label %unknown
read:
  %rank = load i64, ptr %rank.at
  %sizes = load ptr, ptr %sizes.at
  %strides = load ptr, ptr %strides.at
  call void @put(ptr %key, i64 %rank)
  br label %each
each:
  %axis = phi i64 [0, %read], [%axis.next, %take]
  %span = phi i64 [1, %read], [%span.next, %take]
  %is.empty = phi i1 [false, %read], [%is.empty.next, %take]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %take, label %done
take:
  %size.at = getelementptr i64, ptr %sizes, i64 %axis
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %size = load i64, ptr %size.at
  %stride = load i64, ptr %stride.at
  call void @put(ptr %key, i64 %size)
  call void @put(ptr %key, i64 %stride)
  %steps = sub i64 %size, 1
  %reach = mul i64 %steps, %stride
  %span.next = add i64 %span, %reach
  %is.zero = icmp eq i64 %size, 0
  %is.empty.next = or i1 %is.empty, %is.zero
  %axis.next = add i64 %axis, 1
  br label %each
done:
  %elements = select i1 %is.empty, i64 0, i64 %span
  ret i64 %elements
unknown:
  call void @spoil(ptr %key)
  ret i64 0
}

; Adds a tensor's signature and keeps its address. A tensor that is not dense on the CPU or CUDA, is negated or wrapped,
; or has lost its memory spoils the key.
define private void @put_tensor(ptr %key, ptr %tensor) nounwind {
entry:
  %dtype.at = alloca i32
  %device.at = alloca i32
  %offset.at = alloca i64
  %capacity.at = alloca i64
  %plain = load %Plain, ptr @plain
  %keys.offset = extractvalue %Plain %plain, 0
  %allowed = extractvalue %Plain %plain, 1
  %needed = extractvalue %Plain %plain, 2
  %implementation = load ptr, ptr %tensor
  %keys.at = getelementptr i8, ptr %implementation, i64 %keys.offset
  %keys = load i64, ptr %keys.at
  %with.allowed = or i64 %keys, %allowed
  %has.no.other = icmp eq i64 %with.allowed, %allowed
  %of.needed = and i64 %keys, %needed
  %has.needed = icmp ne i64 %of.needed, 0
  %is.plain = and i1 %has.no.other, %has.needed
  %tensors.at = getelementptr %Key, ptr %key, i64 0, i32 3
  %tensors = load i64, ptr %tensors.at
  %has.room = icmp ult i64 %tensors, 32
  %is.welcome = and i1 %is.plain, %has.room
  br i1 %is.welcome, label %ask, label %refuse
ask:
  %address.at = getelementptr %Key, ptr %key, i64 0, i32 4, i64 %tensors
  %span = call i64 @put_axes(ptr %key, ptr %tensor)
  call i32 @aoti_torch_get_dtype(ptr %tensor, ptr %dtype.at)
  call i32 @aoti_torch_get_device_index(ptr %tensor, ptr %device.at)
  %address.status = call i32 @aoti_torch_get_data_ptr(ptr %tensor, ptr %address.at)
  %offset.status = call i32 @aoti_torch_get_storage_offset(ptr %tensor, ptr %offset.at)
  %capacity.status = call i32 @aoti_torch_get_storage_size(ptr %tensor, ptr %capacity.at)
  %either = or i32 %address.status, %offset.status
  %status = or i32 %either, %capacity.status
  %is.known = icmp eq i32 %status, 0
  br i1 %is.known, label %measure, label %refuse
measure:
  %dtype = load i32, ptr %dtype.at
  %address = load i64, ptr %address.at
  %offset = load i64, ptr %offset.at
  %capacity = load i64, ptr %capacity.at
  %itemsize = call i64 @aoti_torch_dtype_element_size(i32 %dtype)
  %start = mul i64 %offset, %itemsize
  %bytes = mul i64 %span, %itemsize
  %end = add i64 %start, %bytes
  %is.allocated = icmp ne i64 %address, %start  ; a view of a freed tensor has its offset for an address
  %is.inside = icmp sle i64 %end, %capacity
  %is.held = and i1 %is.allocated, %is.inside
  %is.empty = icmp eq i64 %span, 0
  %has.memory = or i1 %is.held, %is.empty
  br i1 %has.memory, label %keep, label %refuse
keep:
  %device = load i32, ptr %device.at
  %wide.device = sext i32 %device to i64
  %wide.dtype = zext i32 %dtype to i64
  %misalignment = urem i64 %address, FULL_ALIGNMENT
  call void @put(ptr %key, i64 %keys)
  call void @put(ptr %key, i64 %wide.device)
  call void @put(ptr %key, i64 %wide.dtype)
  call void @put(ptr %key, i64 %misalignment)
  %tensors.next = add i64 %tensors, 1
  store i64 %tensors.next, ptr %tensors.at
  ret void
refuse:
  call void @spoil(ptr %key)
  ret void
}
