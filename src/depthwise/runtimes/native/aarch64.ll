; What pool.ll needs of an Arm processor.

declare void @llvm.aarch64.isb(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

define private void @pause() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

; Calls a kernel with FPCR at its default, then gives the thread its own back.
define private void @compute(ptr %kernel, i64 %begin, i64 %end, ptr %arguments) nounwind {
entry:
  %own = call i64 @llvm.aarch64.get.fpcr()
  %is.default = icmp eq i64 %own, 0
  br i1 %is.default, label %plain, label %switch
plain:
  call void %kernel(i64 %begin, i64 %end, ptr %arguments)
  ret void
switch:
  call void @llvm.aarch64.set.fpcr(i64 0)
  call void %kernel(i64 %begin, i64 %end, ptr %arguments)
  call void @llvm.aarch64.set.fpcr(i64 %own)
  ret void
}
