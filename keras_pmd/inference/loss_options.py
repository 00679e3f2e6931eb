"""The fixed options of `PMDLoss`."""

from dataclasses import dataclass

from keras_pmd._checks import check_choice, check_count, check_number
from keras_pmd.inference.objectives import OBJECTIVES

MAX_LATTICE_SIZE = 2**16
MAX_MOVE_STEPS = 64
MAX_WINDOW_ROWS = 4096


@dataclass(frozen=True)
class LossOptions:
    """The arguments of `PMDLoss` that cannot change after construction, validated."""

    objective: str
    backward_particles: int | None
    path_gradient: bool
    free_bits: float
    dataset_size: int
    window_rows: int
    seed: int | None
    prior_particles: int
    move_steps: int
    forward_particles: str

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        if self.backward_particles is not None:
            check_count("backward_particles", self.backward_particles)
        check_number("free_bits", self.free_bits)
        check_count("dataset_size", self.dataset_size)
        check_count("window_rows", self.window_rows, maximum=MAX_WINDOW_ROWS)
        check_count("prior_particles", self.prior_particles, 0, MAX_LATTICE_SIZE)
        check_count("move_steps", self.move_steps, 0, MAX_MOVE_STEPS)
        check_choice("forward_particles", self.forward_particles, ("auto", "all"))

    def allows_single_particle(self, particle_count: int) -> bool:
        """Return whether training may decode one particle of each row instead of all."""
        needs_all_particles = (
            self.forward_particles == "all"
            or self.objective == "thesis"
            or self.backward_particles != 1
            or self.prior_particles
            or self.move_steps
        )
        return particle_count > 1 and not needs_all_particles
