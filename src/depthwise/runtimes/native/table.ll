; The table of launches that both native runners walk. `runner.py` writes it, in 64-bit words.
;
; Each runner defines `i32 @run(ptr %table, ptr %stream, ptr %buffers)`, which returns 0 if all went well. It takes
; the buffers' addresses at each call, touches no Python object, and may be called by any number of threads.

%Table = type { ptr, i64 }  ; what the back end needs for every launch, and the number of launches, which follow
; The kernel, its work, two numbers that the back end defines, and how many arrays and integers it has.
; A %Ref for each array follows, and then the integers.
%Launch = type { ptr, i64, i64, i64, i64, i64 }
%Ref = type { i64, i64 }    ; a buffer's index and an offset in bytes; or -1 and a fixed address
%Arguments = type [128 x i64]

define private ptr @field(ptr %record, i64 %index) nounwind {
  %at = getelementptr ptr, ptr %record, i64 %index
  %field = load ptr, ptr %at
  ret ptr %field
}

; Writes a launch's addresses and integers to `arguments`, and returns the next launch.
define private ptr @bind(ptr %launch, ptr %buffers, ptr %arguments) nounwind {
entry:
  %fields = load %Launch, ptr %launch
  %arrays = extractvalue %Launch %fields, 4
  %integers = extractvalue %Launch %fields, 5
  %refs = getelementptr %Launch, ptr %launch, i64 1
  %values = getelementptr %Ref, ptr %refs, i64 %arrays
  %after.arrays = getelementptr i64, ptr %arguments, i64 %arrays
  br label %each.array
each.array:
  %array = phi i64 [0, %entry], [%array.next, %put]
  %more.arrays = icmp slt i64 %array, %arrays
  br i1 %more.arrays, label %read, label %each.integer
read:
  %ref.at = getelementptr %Ref, ptr %refs, i64 %array
  %ref = load %Ref, ptr %ref.at
  %buffer = extractvalue %Ref %ref, 0
  %offset = extractvalue %Ref %ref, 1
  %is.fixed = icmp slt i64 %buffer, 0
  br i1 %is.fixed, label %put, label %look.up
look.up:
  %given.at = getelementptr i64, ptr %buffers, i64 %buffer
  %given = load i64, ptr %given.at
  br label %put
put:
  %base = phi i64 [0, %read], [%given, %look.up]
  %address = add i64 %base, %offset
  %address.at = getelementptr i64, ptr %arguments, i64 %array
  store i64 %address, ptr %address.at
  %array.next = add i64 %array, 1
  br label %each.array
each.integer:
  %integer = phi i64 [0, %each.array], [%integer.next, %copy]
  %value.at = getelementptr i64, ptr %values, i64 %integer
  %more.integers = icmp slt i64 %integer, %integers
  br i1 %more.integers, label %copy, label %done
copy:
  %value = load i64, ptr %value.at
  %copy.at = getelementptr i64, ptr %after.arrays, i64 %integer
  store i64 %value, ptr %copy.at
  %integer.next = add i64 %integer, 1
  br label %each.integer
done:
  ret ptr %value.at
}
