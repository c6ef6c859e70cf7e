"""The processor that a kernel is for, and LLVM, which turns the kernel's text into that processor's code."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding as llvm

from sdeprob.simulation.native.code import Code
from sdeprob.simulation.native.program import Unsupported

_SYSTEMS = ("linux", "darwin")  # on which a kernel is sure to find C's mathematical library in the process
_X86_FLUSH_TO_ZERO = 0x8040  # in the register MXCSR
_ARM_FLUSH_TO_ZERO = 1 << 24  # in the register FPCR

_compiling = threading.Lock()


class Processor(NamedTuple):
    """LLVM's names for a processor."""

    triple: str
    name: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """The paths that a kernel takes at a time.

        They fill two registers in float32. Each instruction of a path waits for the one before, so with a single
        register the processor would be idle for half of the time.
        """
        features = self.features.split(",")
        if "+avx512f" in features:
            return 32
        return 16 if "+avx2" in features else 8


@functools.cache
def this_processor() -> Processor:
    """Returns the processor that this process runs on, or raises `Unsupported` if no kernel can be built for it."""
    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")) or not any(system in triple for system in _SYSTEMS):
        raise Unsupported(f"the platform {triple}")
    return Processor(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@contextlib.contextmanager
def subnormals_as_zero(code: Code, processor: Processor) -> Iterator[None]:
    """Instructions within it take subnormal numbers for zero, as XLA's do. Some processors are very slow on them.

    The mode belongs to the thread, which goes on to run Python and NumPy, so the old one is restored at the end.
    """
    if processor.is_x86:
        saved = code.local("i32")
        changed = code.local("i32")
        code.statement(code.call("llvm.x86.sse.stmxcsr", "void", [("ptr", saved)]))
        saved_mode = code.impure(f"load i32, ptr {saved}")
        mode = code.impure(f"or i32 {saved_mode}, {_X86_FLUSH_TO_ZERO}")
        code.statement(f"store i32 {mode}, ptr {changed}")
        setter = "llvm.x86.sse.ldmxcsr"
        new = ("ptr", changed)
        old = ("ptr", saved)
    else:
        saved = code.impure(code.call("llvm.aarch64.get.fpcr", "i64", []))
        changed = code.impure(f"or i64 {saved}, {_ARM_FLUSH_TO_ZERO}")
        setter = "llvm.aarch64.set.fpcr"
        new = ("i64", changed)
        old = ("i64", saved)
    code.statement(code.call(setter, "void", [new]))
    yield
    code.statement(code.call(setter, "void", [old]))


def assembly(text: str, processor: Processor) -> str:
    """Returns the machine code in readable form, for any processor that LLVM knows. Tests inspect it."""
    with _compiling:
        module, target = _optimised(text, processor)
        return target.emit_assembly(module)


def loaded(text: str, processor: Processor) -> llvm.ExecutionEngine:
    """Returns the machine code, ready to run for as long as this object lives."""
    with _compiling:
        engine = llvm.create_mcjit_compiler(*_optimised(text, processor))
        engine.finalize_object()
        return engine


def _optimised(text: str, processor: Processor) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """Returns the text as an optimised module, with the target machine for the processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The small code model would be a little quicker, but nothing guarantees that constants are loaded near the code.
    target = llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(text)
    module.triple = processor.triple
    module.data_layout = str(target.target_data)
    module.verify()
    # The code is already vectorised, inlined and hoisted, so a few passes do as well as LLVM's usual hundred.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module, target
