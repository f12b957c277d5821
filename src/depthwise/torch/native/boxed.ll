; The kernel of every operator, as PyTorch's stable C interface calls it. It needs table.ll.
;
; The stack holds a word for each argument. The kernel owns what those point to, and leaves its results in their place.
; An argument's kind is 0 for a tensor, 1 for a list of numbers, 2 for a string or 3 for a number, plus 4 if optional.

; The number that its keys begin with, its arguments' kinds, and the Python function for what the table cannot answer.
%Operator = type { i64, ptr, ptr }

@operators = global [MOST_OPERATORS x %Operator] zeroinitializer
@library = private constant [10 x i8] c"depthwise\00"
@interrupted = private constant [25 x i8] c"the call was interrupted\00"

declare i32 @torch_list_size(ptr, ptr)
declare i32 @torch_list_get_item(ptr, i64, ptr)
declare i32 @torch_delete_list(ptr)
declare i32 @torch_string_length(ptr, ptr)
declare i32 @torch_string_c_str(ptr, ptr)
declare i32 @torch_delete_string(ptr)
declare void @torch.delete_optional(ptr)
declare void @aoti_torch_check(ptr, ptr, ptr, i64, ptr)

define private void @put_argument(ptr %key, i64 %kind, ptr %value) nounwind {
entry:
  %length.at = alloca i64
  %item.at = alloca i64
  switch i64 %kind, label %optional [i64 0, label %tensor  i64 1, label %list  i64 2, label %string  i64 3, label %number]
optional:
  %is.present = icmp ne ptr %value, null
  %flag = zext i1 %is.present to i64
  call void @put(ptr %key, i64 %flag)
  br i1 %is.present, label %present, label %done
present:
  %inner.kind = sub i64 %kind, 4
  %inner = load ptr, ptr %value
  call void @put_argument(ptr %key, i64 %inner.kind, ptr %inner)
  ret void
tensor:
  call void @put_tensor(ptr %key, ptr %value)
  ret void
list:
  call i32 @torch_list_size(ptr %value, ptr %length.at)
  %length = load i64, ptr %length.at
  call void @put(ptr %key, i64 %length)
  br label %each
each:
  %index = phi i64 [0, %list], [%index.next, %take]
  %more = icmp slt i64 %index, %length
  br i1 %more, label %take, label %done
take:
  call i32 @torch_list_get_item(ptr %value, i64 %index, ptr %item.at)
  %item = load i64, ptr %item.at
  call void @put(ptr %key, i64 %item)
  %index.next = add i64 %index, 1
  br label %each
string:
  call i32 @torch_string_length(ptr %value, ptr %length.at)
  call i32 @torch_string_c_str(ptr %value, ptr %item.at)
  %bytes = load i64, ptr %length.at
  %text = load ptr, ptr %item.at
  call void @put_text(ptr %key, ptr %text, i64 %bytes)
  ret void
number:
  %word = ptrtoint ptr %value to i64
  call void @put(ptr %key, i64 %word)
  ret void
done:
  ret void
}

; It takes the key only to have the type of @put_argument.
define private void @delete_argument(ptr %key, i64 %kind, ptr %value) nounwind {
entry:
  switch i64 %kind, label %optional [i64 0, label %tensor  i64 1, label %list  i64 2, label %string  i64 3, label %done]
optional:
  %is.present = icmp ne ptr %value, null
  br i1 %is.present, label %present, label %done
present:
  %inner.kind = sub i64 %kind, 4
  %inner = load ptr, ptr %value
  call void @delete_argument(ptr %key, i64 %inner.kind, ptr %inner)
  call void @torch.delete_optional(ptr %value)
  ret void
tensor:
  call i32 @aoti_torch_delete_tensor_object(ptr %value)
  ret void
list:
  call i32 @torch_delete_list(ptr %value)
  ret void
string:
  call i32 @torch_delete_string(ptr %value)
  ret void
done:
  ret void
}

define private void @for_each_argument(ptr %visit, ptr %key, ptr %kinds, ptr %stack, i64 %count) nounwind {
entry:
  br label %each
each:
  %index = phi i64 [0, %entry], [%index.next, %take]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %take, label %done
take:
  %kind.at = getelementptr i64, ptr %kinds, i64 %index
  %value.at = getelementptr ptr, ptr %stack, i64 %index
  %kind = load i64, ptr %kind.at
  %value = load ptr, ptr %value.at
  call void %visit(ptr %key, i64 %kind, ptr %value)
  %index.next = add i64 %index, 1
  br label %each
done:
  ret void
}

; Returns null, or the message of an error.
define private ptr @answer(ptr %operator, ptr %stack, i64 %arguments, i64 %results) nounwind noinline {
start:
  %key = alloca %Key
  %handles = alloca %Handles
  %message.at = alloca ptr
  %fields = load %Operator, ptr %operator
  %owner = extractvalue %Operator %fields, 0
  %kinds = extractvalue %Operator %fields, 1
  call void @begin(ptr %key, i64 %owner)
  call void @for_each_argument(ptr @put_argument, ptr %key, ptr %kinds, ptr %stack, i64 %arguments)
  %is.spoiled = call i1 @is_spoiled(ptr %key)
  br i1 %is.spoiled, label %python, label %look.up
look.up:
  %bucket = call ptr @enter(ptr %key)
  %entry = call ptr @find(ptr %bucket, ptr %key)
  %is.missing = icmp eq ptr %entry, null
  br i1 %is.missing, label %tried, label %found
found:
  %launched = call i32 @launch(ptr %entry, ptr %key, ptr %handles)
  br label %tried
tried:
  %status = phi i32 [IS_DECLINED, %look.up], [%launched, %found]
  call void @leave(ptr %bucket)
  %key.bytes = call i64 @key_bytes(ptr %key)
  %is.done = icmp eq i32 %status, 0
  br i1 %is.done, label %finish, label %python
python:
  %reason = phi i32 [IS_DECLINED, %start], [%status, %tried]
  %bytes = phi i64 [0, %start], [%key.bytes, %tried]
  %in.python = extractvalue %Operator %fields, 2
  store ptr @interrupted, ptr %message.at
  call void %in.python(ptr %stack, ptr %key, i64 %bytes, i32 %reason, ptr %handles, ptr %message.at)
  %written = load ptr, ptr %message.at
  br label %finish
finish:
  %message = phi ptr [null, %tried], [%written, %python]
  call void @for_each_argument(ptr @delete_argument, ptr null, ptr %kinds, ptr %stack, i64 %arguments)
  br label %each
each:
  %index = phi i64 [0, %finish], [%index.next, %give]
  %more = icmp slt i64 %index, %results
  br i1 %more, label %give, label %done
give:
  %handle.at = getelementptr ptr, ptr %handles, i64 %index
  %result.at = getelementptr ptr, ptr %stack, i64 %index
  %handle = load ptr, ptr %handle.at
  store ptr %handle, ptr %result.at
  %index.next = add i64 %index, 1
  br label %each
done:
  ret ptr %message
}

; PyTorch gives a kernel nothing that tells the operators apart, so `library.py` adds one of these lines for each:
;   define void @boxed.N(the same parameters) { musttail call void @boxed(stack, arguments, results, N, null) }
; The C++ exception is thrown from a tail call, when none of these frames is left for it to unwind.
define private void @boxed(ptr %stack, ptr %arguments, ptr %results, i64 %index, ptr %unused) noinline {
entry:
  %operator = getelementptr %Operator, ptr @operators, i64 %index
  %argument.count = ptrtoint ptr %arguments to i64
  %result.count = ptrtoint ptr %results to i64
  %message = call ptr @answer(ptr %operator, ptr %stack, i64 %argument.count, i64 %result.count)
  %has.failed = icmp ne ptr %message, null
  br i1 %has.failed, label %throw, label %done
throw:
  musttail call void @aoti_torch_check(ptr null, ptr @library, ptr @library, i64 0, ptr %message)
  ret void
done:
  ret void
}
