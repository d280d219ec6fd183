"""How large a fault must be to be worth a finding. Most are shares, from 0 to 1."""

# Idle time that has one cause.
IDLE_SHARE, CRITICAL_IDLE_SHARE = 0.1, 0.5  # of steady training
IDLE_SHARE_OF_A_PART, IDLE_SHARE_OF_THE_WHOLE = 0.25, 0.05  # where only a part of the run has it
SHORTEST_PART_SECONDS, FEWEST_SAMPLES = 2.0, 30
LARGEST_OCCASION = 0.7  # of the time lost; a larger single occasion is set-up, not a pattern
WARM_UP_SHARE, WARM_UP_SECONDS = 0.25, 10.0  # a cost that ends this early is not a fault

# Ranks that wait for each other.
WAITING_SHARE, TRAFFIC_SHARE = 0.15, 0.2
FEWEST_DELAYS, LEAST_SECONDS_WAITED = 3, 0.3
FEWEST_UNSYNCED_STEPS = 3

# Shares of the model's work.
SOME_WORK, MUCH_WORK, MOST_WORK, NEARLY_ALL_WORK = 0.1, 0.25, 0.5, 0.8
FEWEST_CPU_CALLS, LONG_CPU_FORWARD_SECONDS = 3, 2.0
SMALLEST_GATHERED_BYTES = 4 << 20

# NVML's readings.
FEWEST_READINGS = 3
CLOCK_LOSS, FAR_BELOW_TOP_CLOCK = 0.05, 0.65
HIGH_UTILIZATION_PERCENT, LOW_SM_PERCENT = 85, 25
