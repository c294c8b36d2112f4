"""The training loop being tuned: the user's objects, their saved state, and their observed behavior."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from wincore_nb._torch.tensor_tree import map_tensors
from wincore_nb.memory.dataset_state import read_dataset_state
from wincore_nb.memory.worker_setup import read_host_rng_state
from wincore_nb.tune import batches
from wincore_nb.tune.changes import find_devices, list_parameters
from wincore_nb.tune.deadline import SearchDeadline
from wincore_nb.tune.recipe import RecipeChange, assign_roles
from wincore_nb.tune.step_inspection import StepInspection
from wincore_nb.tune.update_error import UpdateSample


class TrainingLoop(ABC):
    """What the search needs from the user's code: a `StepFunctionLoop` or a `SuspendedLoop`.

    Attributes:
        models: The modules that a step calls. `model` is the first, which is the largest.
        loader: The source of batches, or None if trials cannot choose the batches.
        batches: Sample batches in memory, for trials that exclude data loading.
        batches_per_call: The number of batches that `run_step` consumes.
        weights: The trainable parameters of the models and of the step's optimizers.
        devices: The devices of the models and `weights`. `device` is the first.
        loader_cpu_fraction: The fraction of the loading time that is CPU time, as opposed to I/O wait.
    """

    def __init__(self, models: list[nn.Module], loader: Any) -> None:
        self.models, self.loader = models, loader
        self.inspection = StepInspection()
        self.batches: list[Any] = []
        self.batches_per_call = 1
        self.weights: list[Tensor] = []
        self._collect_weights()
        self.loader_cpu_fraction, self.loading_is_random = 1.0, True
        self.dataset_has_generators = self.loading_mutates_dataset = self.step_mutates_dataset = False
        self._mutates_batches = True
        self._one_cycle_schedulers: list[OneCycleLR] = []

    @abstractmethod
    def restore_state(self) -> None:
        """Revert the steps and recipes that have run since the state was saved."""

    @abstractmethod
    def run_step(self, source: Iterator[Any]) -> Any:
        """Train on the next batches of the endless `source`, unmodified, and return the loss if known."""

    def run_steps(self, source: Iterator[Any], max_count: int, deadline: SearchDeadline) -> int:
        """Run from one to `max_count` steps with the least overhead, and return their number."""
        __tracebackhide__ = True
        self.run_step(source)
        return 1

    @abstractmethod
    def ignore_losses(self) -> AbstractContextManager[None]:
        """Skip the recording of losses in the block, because it would slow down a timed step."""

    def get_objects_by_role(self) -> dict[str, Any]:
        """Return the objects that a recipe's code refers to, keyed by template field."""
        return assign_roles(self.models, self.inspection.optimizers) | {"loader": self.loader}

    def find_obstacle(self, change: RecipeChange) -> str | None:
        """Return why this kind of loop cannot try `change`, or None if it can."""
        return None

    def prepare_update(self) -> None:
        """Prepare for a step whose update is compared with that of another step."""
        return

    def sample_complete_update(self, sample_update: Callable[[], UpdateSample]) -> UpdateSample:
        """Return the result of `sample_update` for an update that accumulated the usual number of batches."""
        return sample_update()

    @property
    def has_stable_baseline(self) -> bool:
        """Whether a sample of the unmodified update stays valid after other trials."""
        return True

    @property
    def is_exhausted(self) -> bool:
        """Whether `restore_state` must be called, and the recipe applied again, before the next step."""
        return False

    @property
    def model(self) -> nn.Module:
        return self.models[0] if self.models else nn.Module()

    @property
    def has_fixed_shapes(self) -> bool:
        return all(
            batches.list_shapes(batch) == batches.list_shapes(self.batches[0]) for batch in self.batches
        )

    @contextmanager
    def _inspect_loading(self, deadline: SearchDeadline) -> Iterator[None]:
        """Load the sample batches, and detect whether loading or the block's steps modify the dataset."""
        states = []
        rng_states: list[object] = []

        def record_dataset_state() -> None:
            if (loader := batches.get_data_loader(self.loader)) is not None:
                # A library's transform may record its last call, and make_loader seeds its generators.
                states.append(read_dataset_state(loader, includes_libraries=False))

        def record_loading() -> None:
            deadline.raise_if_expired()
            rng_states.append(read_host_rng_state())
            if not states:  # the first batch may open files lazily, which each worker can do too
                record_dataset_state()

        self.batches, self.loader_cpu_fraction = batches.load_first_batches(self.loader, record_loading)
        self.loading_is_random = len(rng_states) < 2 or rng_states[0] != rng_states[-1]
        record_dataset_state()
        yield
        record_dataset_state()
        if states:
            first, loaded, stepped = states
            self.dataset_has_generators = bool(loaded.generators)
            self.loading_mutates_dataset = not loaded.matches(first)
            self.step_mutates_dataset = stepped.digest != loaded.digest

    def _collect_weights(self) -> None:
        """Set `weights`, `devices` and `device` from the models and optimizers."""
        models = nn.ModuleList(self.models)
        parameters = [*models.parameters(), *list_parameters(*self.inspection.optimizers)]
        self.weights = list(dict.fromkeys(p for p in parameters if p.requires_grad))
        self.devices = find_devices(models, *self.weights)
        self.device = self.devices[0]

    def _protect_batch(self, batch: Any) -> Any:
        """Copy the containers of `batch`, and its tensors too if the step modifies them in place."""
        if self._mutates_batches:
            return batches.copy_batch(batch)
        # This runs in timed steps, so the usual flat batch avoids the general traversal.
        if type(batch) in (list, tuple) and all(type(item) is Tensor for item in batch):
            return batch[:]
        return map_tensors(lambda tensor: tensor, batch)

    def _wrap_schedulers(self) -> None:
        """Return each OneCycleLR to the start of its cycle at `total_steps`, after which it would raise."""
        for scheduler in self._one_cycle_schedulers:
            scheduler.last_epoch %= max(1, scheduler.total_steps)
