; A kernel that asks Linux to back an array with huge pages. Its arguments are the array, its size, and madvise.

%Request = type { i64, i64, ptr }

define void @ask_for_huge_pages(i64 %begin, i64 %end, ptr %arguments) nounwind {
  %request = load %Request, ptr %arguments, align 1
  %first = extractvalue %Request %request, 0
  %bytes = extractvalue %Request %request, 1
  %madvise = extractvalue %Request %request, 2
  ; Only the whole 2 MiB pages inside the array, so that its neighbours are left alone.
  %raised = add i64 %first, 2097151
  %start = and i64 %raised, -2097152
  %last = add i64 %first, %bytes
  %stop = and i64 %last, -2097152
  %length = sub i64 %stop, %start
  call i32 %madvise(i64 %start, i64 %length, i32 14)  ; MADV_HUGEPAGE; a refusal costs nothing but speed
  ret void
}
