; What pool.ll needs of an x86-64 processor.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define private void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

; Calls a kernel with MXCSR at its default, then gives the thread its own back.
define private void @compute(ptr %kernel, i64 %begin, i64 %end, ptr %arguments) nounwind {
entry:
  %own.at = alloca i32
  %default.at = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %own.at)
  %own = load i32, ptr %own.at
  %mode = and i32 %own, u0xFFC0               ; the lower bits only record exceptions
  %is.default = icmp eq i32 %mode, u0x1F80
  br i1 %is.default, label %plain, label %switch
plain:
  call void %kernel(i64 %begin, i64 %end, ptr %arguments)
  ret void
switch:
  store i32 u0x1F80, ptr %default.at
  call void @llvm.x86.sse.ldmxcsr(ptr %default.at)
  call void %kernel(i64 %begin, i64 %end, ptr %arguments)
  call void @llvm.x86.sse.ldmxcsr(ptr %own.at)
  ret void
}
