"""Finds the fastest variant of a kernel that matches a reference implementation."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from math import prod
from typing import Any, NamedTuple, Protocol

from wincore_nb.benchmarking.selection import select_winner
from wincore_nb.benchmarking.timer import Timing
from wincore_nb.kernels import autotune_cache
from wincore_nb.kernels.autotune_result import AutotuneTrial, LaunchOptionsFactory, Tuning
from wincore_nb.kernels.cuda_variants import CudaVariants
from wincore_nb.kernels.errors import CompileError, KernelError
from wincore_nb.kernels.kernel import Kernel
from wincore_nb.kernels.variant_runner import VariantRunner
from wincore_nb.kernels.webgpu.shader import Shader
from wincore_nb.kernels.webgpu.shader_variants import ShaderVariants
from wincore_nb.kernels.webgpu.source import is_wgsl
from wincore_nb.results.formatting import sanitize_text
from wincore_nb.results.progress import create_progress_bar

_MAX_VARIANTS = 10_000
_FINALIST_COUNT = 3
_SCREENING_BUDGET_S, _FINAL_BUDGET_S = 0.03, 0.2
Settings = dict[str, Any]


class VariantBackend(Protocol):
    """What the search needs from CUDA or WebGPU.

    Attributes:
        identity: The source and its options, which with `gpu` and `compiler` are the cache key.
        code: The source without comments. A setting whose name occurs in it is a define.
        tensor_arguments: The arguments, with a tensor in place of each array or buffer.
        compile_thread_count: How many variants may compile while another is timed.
    """

    identity: Any
    gpu: str
    compiler: Any
    code: str
    tensor_arguments: Any
    compile_thread_count: int

    def compile_variant(self, defines: Mapping[str, Any]) -> Kernel | Shader: ...

    def restore_arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Return copies of `tensor_arguments` as the types that the user's functions expect."""

    def wrap_reference(self, kernel: Any, reference: Callable[..., object]) -> Callable[..., object]:
        """Return `reference` as a function of `tensor_arguments`."""

    def synchronize(self, settings_text: str) -> None:
        """Wait for the device. Raise `KernelError`, naming the settings, if it has become unusable."""

    def measure_variant(
        self, kernel: Any, arguments: Sequence[Any], options: Mapping[str, Any], budget_s: float
    ) -> Timing: ...


class _TimedVariant(NamedTuple):
    """A variant that matches the reference, with its timing."""

    trial: AutotuneTrial
    kernel: Kernel | Shader
    timing: Timing


def autotune(
    kernel: Kernel | Shader | str,
    space: Mapping[str, Sequence[Any]],
    arguments: Sequence[Any],
    launch: LaunchOptionsFactory,
    reference: Callable[..., object],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    retune: bool = False,
    progress: bool = True,
) -> Tuning:
    """Try every combination of settings in `space`, and select the fastest correct one.

    Args:
        kernel: A compiled kernel or shader, or its CUDA or WGSL source.
        space: The values to try for each setting. A name that occurs in the source is defined as a
            macro, or in WGSL as a constant.
        arguments: The kernel's arguments. Variants run on copies of the tensors.
        launch: Called as `launch(settings, *arguments)`. Returns a dict with `grid`, and for CUDA
            optionally `block` and `shared`.
        reference: Called as `reference(*arguments)`. Writes the expected output into its arguments.
        rtol: The relative tolerance. Without `rtol` and `atol`, the defaults of
            `torch.testing.assert_close` apply. If only one is given, the other is 0.
        atol: The absolute tolerance.
        retune: Search even if a winner is cached.
        progress: Whether to show a progress bar.

    Returns:
        The ranking of the variants. Call it with the kernel's arguments to run the winner.

    Raises:
        ValueError: `space` is invalid or too large, a CUDA kernel has no CUDA tensor, or `reference`
            writes nothing.
        TypeError: The number of `arguments` does not match the kernel.
        CompileError: No variant compiles.
        KernelError: No variant matches the reference, or one crashed the CUDA context.
    """
    variants = _list_variants(space)
    backend = _create_backend(kernel, arguments)
    search = _VariantSearch(backend, launch, reference, rtol, atol)
    gpu = backend.gpu
    cache_path = autotune_cache.get_cache_path(
        (backend.identity, variants, gpu, backend.compiler), backend.tensor_arguments
    )
    if not retune and (cached := autotune_cache.load_winner(cache_path, variants)):
        compiled = search.compile_variant(cached.settings)
        if not isinstance(compiled, CompileError) and not search.check_variant(cached.settings, compiled):
            return Tuning(compiled, launch, [cached], gpu, remembered=True)
    results = search.screen_variants(variants, progress)
    # The minimum of many short timings is biased by noise, so the best few are timed again for longer.
    finalists = [
        search.time_variant(trial.settings, variant, _FINAL_BUDGET_S)
        for trial, variant in results[:_FINALIST_COUNT]
        if trial.seconds and variant
    ]
    if not finalists:
        first = results[0][0]
        raise KernelError(f"No variant is correct. With {first.format_settings()}, {first.rejection_reason}.")
    winner = select_winner(finalists, lambda finalist: finalist.timing)
    autotune_cache.save_winner(cache_path, variants, winner.trial)
    runners_up = [finalist.trial for finalist in finalists if finalist is not winner]
    runners_up.sort(key=AutotuneTrial.get_sort_key)
    trials = [winner.trial, *runners_up, *(trial for trial, _ in results[len(finalists) :])]
    return Tuning(winner.kernel, launch, trials, gpu, remembered=False)


def _create_backend(kernel: Kernel | Shader | str, arguments: Sequence[Any]) -> VariantBackend:
    if isinstance(kernel, Shader) or (isinstance(kernel, str) and is_wgsl(kernel)):
        return ShaderVariants(kernel, arguments)
    return CudaVariants(kernel, arguments)


def _list_variants(space: Mapping[str, Sequence[Any]]) -> list[Settings]:
    """Validate `space` and return every combination of its values."""
    for name, values in space.items():
        if (
            not str(name).isidentifier()
            or isinstance(values, str)
            or not hasattr(values, "__len__")
            or not len(values)
        ):
            raise ValueError(
                f"space must map each identifier to a non-empty list of values, got {name!r}: {values!r}."
            )
    if (count := prod(map(len, space.values()))) > _MAX_VARIANTS:
        raise ValueError(f"space has {count:,} variants, but the maximum is {_MAX_VARIANTS:,}.")
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


class _VariantSearch:
    """Compiles, checks and times the variants of one kernel."""

    def __init__(
        self,
        backend: VariantBackend,
        launch: LaunchOptionsFactory,
        reference: Callable[..., object],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._backend, self._launch, self._reference = backend, launch, reference
        self._tolerances = rtol, atol
        self._identifiers = set(re.findall(r"\w+", backend.code))
        self._runner: VariantRunner | None = None

    def _get_defines(self, settings: Settings) -> tuple[tuple[str, Any], ...]:
        """Return the settings whose names occur in the source, which become macros."""
        return tuple((name, value) for name, value in settings.items() if name in self._identifiers)

    def compile_variant(self, settings: Settings) -> Kernel | Shader | CompileError:
        """Compile the kernel with `settings`. A compile error is returned, not raised."""
        try:
            return self._backend.compile_variant(dict(self._get_defines(settings)))
        except CompileError as error:
            return error

    def screen_variants(
        self, variants: list[Settings], progress: bool
    ) -> list[tuple[AutotuneTrial, Kernel | Shader | None]]:
        """Check and briefly time every variant, and return them fastest first.

        If the backend allows it, later variants compile in threads while earlier ones run.
        """
        pool = ThreadPoolExecutor(self._backend.compile_thread_count or 1)
        bar = create_progress_bar("Tuning", len(variants), "variants", progress)
        results = list[tuple[AutotuneTrial, Kernel | Shader | None]]()
        errors = []
        try:
            distinct = {repr(self._get_defines(settings)): settings for settings in variants}
            builds = {key: pool.submit(self.compile_variant, settings) for key, settings in distinct.items()}
            if not self._backend.compile_thread_count:
                wait(builds.values())
            for settings in variants:
                compiled = builds[repr(self._get_defines(settings))].result()
                if isinstance(compiled, CompileError):
                    errors.append(compiled)
                    cause = next(
                        (line for line in str(compiled).splitlines() if "error" in line), str(compiled)
                    )
                    message = f"it does not compile: {sanitize_text(cause, 160)}"
                    results.append((AutotuneTrial(settings, None, message), None))
                elif reason := self.check_variant(settings, compiled):
                    results.append((AutotuneTrial(settings, None, reason), compiled))
                else:
                    results.append(
                        (self.time_variant(settings, compiled, _SCREENING_BUDGET_S).trial, compiled)
                    )
                bar.update()
        finally:
            bar.close()
            pool.shutdown(cancel_futures=True)
        if len(errors) == len(variants):
            raise errors[0]
        return sorted(results, key=lambda result: (result[0].get_sort_key(), result[1] is None))

    def _prepare_launch(
        self, settings: Settings, kernel: Kernel | Shader
    ) -> tuple[VariantRunner, Sequence[Any], Mapping[str, Any]]:
        """Reset the copies of the arguments. Return their runner, the copies and the launch options."""
        if self._runner is None:
            arguments = self._backend.tensor_arguments
            if len(names := [parameter.name for parameter in kernel.parameters]) != len(arguments):
                raise TypeError(f"{kernel.name} takes {len(names)} arguments, not {len(arguments)}.")
            reference = self._backend.wrap_reference(kernel, self._reference)
            self._runner = VariantRunner(arguments, names, reference, *self._tolerances)
        self._runner.reset_arguments()
        copies = self._backend.restore_arguments(self._runner.arguments)
        return self._runner, copies, self._launch(dict(settings), *copies)

    def check_variant(self, settings: Settings, kernel: Kernel | Shader) -> str | None:
        """Run the variant once, and return the reason to reject it, or None if it is correct."""
        runner, arguments, options = self._prepare_launch(settings, kernel)
        try:
            kernel(*arguments, **options)
        except (ValueError, KernelError) as error:
            return f"it cannot be launched: {str(error).rstrip('.')}"
        self._backend.synchronize(AutotuneTrial(settings, None).format_settings())
        return runner.find_mismatch()

    def time_variant(self, settings: Settings, kernel: Kernel | Shader, budget_s: float) -> _TimedVariant:
        _, arguments, options = self._prepare_launch(settings, kernel)
        timing = self._backend.measure_variant(kernel, arguments, options, budget_s)
        registers = kernel.resources.registers if isinstance(kernel, Kernel) and kernel.resources else None
        return _TimedVariant(AutotuneTrial(settings, timing.median_s, None, registers), kernel, timing)
