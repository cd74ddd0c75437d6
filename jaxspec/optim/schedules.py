"""Step sizes."""

from typing import Any

import optax


def inverse_time(alpha: float, *, start: float = 1) -> optax.Schedule:
    """The step size 1/(αt) for t = start, start + 1, ...

    On an α-strongly convex objective, projected SGD then has E‖θ_T − θ*‖² = O(1/T) (Han, Avron and
    Shin, 2018). With a largest curvature L, the steps before t = L/2α overshoot: where no
    projection contains them, set `start` to L/α.

    Args:
        alpha: the least curvature α.
        start: the first t.

    Returns:
        A schedule, which optax takes in place of a learning rate.

    Example:
        >>> [js.optim.inverse_time(2.0)(count) for count in (0, 1)]
        [0.5, 0.25]
    """
    for name, value in [("alpha", alpha), ("start", start)]:
        if isinstance(value, int | float) and not value > 0:
            raise ValueError(f"`{name}` must be positive, not {value}.")

    def schedule(count: Any) -> Any:
        return 1 / (alpha * (count + start))

    return schedule
