"""What both `job` and `fleet` say of the history that they read."""

IMPOSSIBLE_VALUES = (
    "Prometheus has values that cannot be true, such as NaN or +Inf. They were left out, with the "
    "means and peaks that they spoil."
)
