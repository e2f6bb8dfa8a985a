"""Our own kernels, with a way to run an altered text in place of the one that was generated."""

from dataclasses import dataclass
from unittest import mock

from gemmsmith import emulator
from gemmsmith.kernels import MAIN
from gemmsmith.problem import Activation, Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, F32
from gemmsmith.runtime import prepare
from gemmsmith.runtime.emulated import EmulatedDevice
from gemmsmith.runtime.host import mistakes, sample_call
from gemmsmith.targets import target_named

FUSED = Epilogue(alpha=True, c=Tensor(BF16, "mn"), bias=Tensor(F32, "n"), activations=(Activation("relu"),))


@dataclass(frozen=True)
class Generated:
    prepared: object
    call: object
    expected: list
    compiled: object

    @property
    def text(self):
        return self.compiled.source

    def mistakes(self, program=None, **options):
        """The kernel must be the only one of its solution. Faults arrive as the emulator raised them."""
        launch, program = emulator.launch, program or emulator.parse(self.text)

        def altered(_, *arguments, **settings):
            try:
                launch(program, *arguments, **settings | options)
            except emulator.Fault as fault:
                found.append(fault)
                raise

        found = []
        with mock.patch.object(emulator, "launch", altered):
            try:
                self.call.run(self.prepared)
            except Exception:
                if found:
                    raise found[0] from None
                raise
        return mistakes(self.expected)


def generated(target, m, n, k, dtype=BF16, layout="rcr", epilogue=FUSED, encoding=(), **parameters):
    """`encoding` holds the problem's options for scales and sparsity."""
    problem = dense_problem(m, n, k, dtype, layout=layout, epilogue=epilogue, **dict(encoding))
    prepared = prepare(problem, EmulatedDevice(target_named(target)), fixed=parameters)
    assert list(prepared.kernels) == [MAIN]
    call = sample_call(problem)
    return Generated(prepared, call, call.expected(), prepared.kernels[MAIN].compile())
