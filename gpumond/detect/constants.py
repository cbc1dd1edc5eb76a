"""Every number that the detector goes by, with its source. A site tunes those in `thresholds`.

"Recorded" means tests/data: one H200 and one H100 that played each part of a job in turn.
"""

from functools import lru_cache

from gpumond.model.readings import MIB

# Time, in seconds.
BUCKET_SECONDS = 10  # five readings at the default interval
YOUNG_SECONDS, YOUNG_BUCKET_SECONDS = 60, 2  # a job's first minute, so that brief jobs show too
GAP_INTERVALS = 4  # a reading this many intervals late, and a bucket late, follows a gap
LONGEST_INTERVAL = 600  # twice the longest that pacing stretches to
LAPSE_SECONDS = 60  # a gap this long could hold a whole spell of work, so the history restarts
RECENT_SECONDS, RECENT_SAMPLES = 60, 24  # the mean of 24 readings of a stall is good to 9 points
LONG_SECONDS, LONG_SAMPLES = 600, 100  # holds two checkpoints of a job that loses much to them
ACROSS_SECONDS = 120  # nodes are scraped seconds apart, and a stall's mean is good to 6 points
HISTORY_BUCKETS = 400  # holds the long window, also in a job's first minute
STEADY_MINUTES = 3  # longer than any condition must last, and than a holdup takes to prove
SETTLED_SECONDS = 30  # longer than start-up bursts, and than two reads of the activity tier

# Statistics.
MIN_SAMPLES = 12  # fewer understate their own variance too much
HINT_SIGMAS = 2  # enough for the time split, where an error costs one bucket
PROOF_SIGMAS = 4  # a finding is tried every bucket for months, so chance must be remote
COIN_VARIANCE = 0.5  # of two readings that are each 0 or 1 by chance; the prior for few readings

# Utilization.
IDLE = 0.02  # a display or a monitor causes this much
RESTING = 0.1  # a rank that writes a checkpoint reads 3-8% in real logs
BUSY = 0.85  # a waiting rank reads 96% or more as recorded; the rest allows for gaps in its work
SPINNING = 0.9  # the least that a hung card is reported to read is a GB10's 96%
UNBROKEN = 0.985  # a kernel that never ends reads 99 or 100%; work in cache read 98%
EXACTLY_FULL = 0.995  # a hung all-reduce reads 100.0% as recorded, and a loop of them 99.2%
STALL_GAP = 0.2  # a suspect this much less busy than its peers stalls, and does not work more

# Memory.
SILENT_MEMORY = 0.01  # one step of the gauge; copies from the host read 2-4% as recorded
TELLING_MEMORY = 0.05  # less activity is too coarse to compare, in steps of 1%
OTHER_WORK = 1.5  # ranks in step differ by under a third in memory activity, in real logs
OFF_SHARE = 0.1  # of readings with no memory activity; 0 in recorded work, 20% up in waiting
AGREEMENT = 0.2  # as recorded, waiting lowers power and memory activity alike to 12 points
NO_CONTEXT_BYTES = 64 * MIB  # less than any CUDA context takes
LOADED_BYTES = 1024 * MIB  # more than the driver's reserve, which old drivers count as used
SAME_FOOTPRINT = 0.1  # data-parallel ranks hold the same memory to within 3%, in real logs
OTHER_PROGRAM = 4  # pipeline stages hold up to twice as much as each other, unlike programs more

# Power.
FLAT = 0.1  # range over minimum; a spinning card's is 1%, or 8% where power is instantaneous
FLAT_DEVIATION = 0.03  # over minutes; spinning is under 0.01 as recorded, light work 0.05 up
SPIN_PREMIUM, SPIN_WATTS = 1.3, 12  # a hot H100 spins at 165 W and rests cold at 120; a T4 41, 29
AWAKE = 0.7  # of the floor; an H100 with no context draws 0.6 of it, a sleeping GeForce less
FAR_BELOW = 0.7  # of earlier work; a hung T4 draws 0.6 of what it works at, and an H100 0.2
PEAK_SHARE = 0.75  # of the limit, which few jobs sustain more of
OVERSHOOT = 1.25  # single readings of instantaneous power pass the limit by this much
UNSEEN_WORK = 1.1  # energy over the readings of power; on a spinning H200 they agree to 0.1%
# The lowest limit that each family ships with, for logs that name the card and give no limit.
FAMILY_LIMITS = {"G?B[23]00": 1000, "G?H200": 600, "H[18]00": 350, "A[18]00|V100S?": 250, "T4": 70}
LARGEST_LIMIT = 1200  # a GB200's


@lru_cache(maxsize=64)
def usual_floor(limit: float) -> float:
    """A spinning card's draw, fitted to 26 W of 70, 90 of 400 and 132 of 700."""
    return 1.35 * float(limit**0.7)


def spin_watts(rest: float) -> float:
    """The most that a card which rests at this power draws when it spins."""
    return SPIN_PREMIUM * rest + SPIN_WATTS


def highest_floor(limit: float) -> float:
    """More than this is work. Reported hangs: 41 W of 70, 120 of 250, 165 of 700."""
    return max(min(15 + 0.5 * limit, 180), 0.3 * limit)


# Traffic, in bytes a second. As recorded, each block of a waiting NCCL kernel reads 34 MiB/s over
# PCIe, and sends 12 MiB/s of requests. NCCL uses 64 blocks at most.
POLLING_IN, POLLING_OUT = 2500 * MIB, 1000 * MIB
DATA_OUT, DATA_RATIO = 200 * MIB, 0.8  # data goes out about as fast as it comes in; requests 0.4
ACTIVE_UNIT = 0.01  # tensor or DRAM activity; 0.000 in recorded hangs

# A GPU's own signals, as recorded on 17 workloads with each step's true times.
HEAVY_WORK = 0.28  # of the way from floor to limit; lighter work varies by as much as a wait takes
DIP = 0.3  # of the way from floor to plateau; work stays above 0.35, and a 20 ms wait gets to 0.25
DENSE_SM, WAITING_SM = 0.9, 0.12  # SM activity of dense work is 0.76 to 0.97, of NCCL 0.06 to 0.24
SM_TOLERANCE = 0.06  # of the busy time; the two signals differ by this much where they agree
RIPPLE = 0.08  # of the peak; waits of 5 ms in each layer make 0.16, and narrow kernels 0.05 at most
# Occupancy of the active SMs. Blocks are spread over all SMs first, so narrow kernels read 0.14.
WIDE_OCCUPANCY, FULL_OCCUPANCY = 0.28, 0.4
DENSE_WATTS = 0.65  # of the limit; the least that kernels which fill the card were seen to draw
STREAMING = 0.65  # DRAM over SM activity; a few SMs suffice to read a model's weights, at 0.74
UNEXPLAINED = 0.3  # of the busy time; if that much may be waiting, the time is not called work
DOUBTED = 0.25  # of the recent busy time, for a doubt to be reported
REST_SECONDS = 3  # with no work; a longer wait may be a part of one pause
WAITING_SECONDS = 90  # holds a minute of waiting beside a short pause
TURNS = 0.25  # of the readings; ranks that all wait for a network never differ
ARITHMETIC = 0.002  # FP32 activity; 0.000 in recorded waits, and 0.007 up in the lightest work

# Clocks, as a share of a peer's.
SLOW_CLOCK = 0.7  # the normal power cap alone takes an H200 down to 0.76
LOWER_CLOCK = 0.85  # from here down, the clock explains a lower power

# Imbalance.
CONFIRMED_SPREAD = 1 / 3  # of `peer-spread`, where a card's own past rules out its silicon
WORTH_PROVING = 1.5  # of the least waiting that counts; midway to `waiting-share`
LOST_SECONDS = 20  # any pause this long fills a bucket, and so is known for a pause
EXCESS_SECONDS, EXCESS_OVER = 6, 0.8  # lost beyond that much of the threshold; a third takes 65 s
STEP_WAIT_SECONDS, STEP_SAMPLES = 20, 7  # of waits that are measured in every step, which suffice
TURN_FACTOR = 2  # a rank that has itself been waiting must cost the others twice that time

# Hang.
HANG_SAMPLES = 8  # all fall into checkpoints that take 15% of the time once in 4 million tries
MIN_SPARSE_SAMPLES = 30  # readings minutes apart, in which recurring pauses would have shown
MOST_HANG_SAMPLES = 150  # what the default `hang-after` has at the default interval
STOP_SECONDS = 120  # ranks in step stop within a step of each other, and few steps take longer

# Health.
CONDITION_SAMPLES = 3  # readings that must show a condition which has to last
SENSOR_SECONDS = 120  # outlasts one bad read of the slowest tier, and ECC scrubbing
STRAY_SECONDS = 30  # two reads of the process list, so that a job's start and end are no strays
THROTTLED_SECONDS = 60  # cards touch their thermal limit briefly under bursts
LOWERED_LIMIT, AT_LIMIT = 0.9, 0.95  # a capped card holds its power within 5% of the limit
HOT_CELSIUS = 83  # where most cards begin to slow down, for logs that give no reasons
HOT_IDLE_CELSIUS = 80  # idle cards read 26 to 53 in public captures, and loaded ones seldom more
STEADY_SECONDS = 45  # three reads of the process list; a hot card at rest loses a degree far sooner
UNOWNED_BYTES = 2 * LOADED_BYTES  # an unused GPU shows a few MiB beyond the driver's reserve
RESERVE_SHARE = 0.125  # of the memory; ECC takes up to an eighth on cards without HBM
LIMIT_TOLERANCE = 1  # watts; a site gives the limit as a whole number
SAVING_GENERATION = 2  # a PCIe link that saves power falls to this or lower, and may then narrow
RETRAIN_SECONDS = 180  # after a reset: three reads of the health tier; not measured
ECC_RATE, ECC_ERRORS = 100, 1000  # a second, and in all; sound memory corrects a few a day at most
PCIE_LOAD = 0.5  # utilization at which no card keeps its link slow to save power
TWO_HEALTH_READS = 130  # seconds that hold two reads of the health tier
RECHECK_SECONDS = 20  # a finding from before a gap must miss three verdicts, since signs flicker
NARROW_PCIE = 0.25  # of the slot's lanes; half is common by design
LINK_ERRORS, LINK_ERROR_RISES = 100, 3  # a healthy link corrects one now and then; not measured
EFFECTIVE_BER = 1e-12  # the most that DCGM lets pass on NVLink 5

# Ranks, seen from the host. Shares are of the time, or of the samples.
RANK_RECORDS = 48  # for each process; over a day, each then spans a third of its age at most
RANK_SPOTS = 32  # lines and paths kept in a record; one that is rarer than these explains nothing
RANK_THREADS = 8  # kinds of thread kept in a record; a program has one or two that feed it
EXITED_RANKS = 64  # remembered, beyond which the oldest go: eight restarts of a full node
KEPT_DIAGNOSES = 64  # of findings; more than last at once on a node
RANK_SAMPLES = 3  # with fewer, one slow step would pass for a state
STILL_STACKS = 5  # at one line; two ranks that move stay at two lines so long once in 1,000 tries
ASLEEP = 0.001  # of a core; a rank that makes steps uses more, and one asleep in a hang less
ENOUGH_STACKS = 10  # what takes 30% of the time then shows in 97 of 100 tries
MOST_PEERS = 16  # a median of more is no better, and a job may have thousands of ranks
RANK_GAP = 0.25  # beyond its peers; ranks in step differ by a tenth, on a crowded machine too
RANK_CHANCE = 1e-3  # that a healthy job's samples single out any of its ranks
STILL = 0.9  # at one line, or in one state; the rest allows for torn reads of a stack
SATURATED = 0.75  # a loader that keeps ahead fills its queue and rests; one that is behind cannot
QUEUED = 0.2  # in the run queue, or throttled; an idle machine causes 0.02 at most
CONTENDED = 0.2  # more of its runnable time in the queue than its peers have
MOSTLY_QUEUED = 0.4  # of its runnable time; one rival on its core makes it half
MORE_CPU = 1.5  # of its peers' CPU time; ranks in step do the same work in it
ALWAYS_LATE = 0.75  # of the moments when ranks wait; of two that take turns, each has half
PAUSED = 0.05  # of the time, beyond its peers, for which all wait for one rank at its own line
MOMENTS = 300  # of a node; pauses that take 5% of a run then show in 15 of them
OUTLIVED_SECONDS = 3  # the ranks of a job that ends well exit within about a second
