"""The tuned constants of the budget and the grower, each with its reason.

They change the speed and never the output. Numbers that describe a single drafter stand at the top of its own file.
"""

# The measured budget

OFFERED_NODES = 32
"""The size of tree that drafters are asked for. On a CPU, a larger one never repays its rows."""
HOPELESS = 0.02
"""Below this chance, what a node gains is lost in the noise of any measurement."""
PROBE_EVERY = 12
"""One step in this many tries another number of nodes, so that no measured cost goes stale."""
TOLERANCE = 0.01
"""The share of the run's time that a drafter may waste. It buys a useless drafter a trial now and then."""
MOST_CREDIT = 24
"""In tokens. A drafter that stops paying is left out once it has wasted this much."""
MOST_DEBT = 64
"""In plain steps. It bounds how long one very slow call keeps a drafter out."""
SLOW_CALL = 3
"""In plain steps. A call that takes longer is taken, once, for a warm-up or a pause of the process."""
SETUP_SECONDS = 0.1
"""The time that a step gives to a drafter's unfinished set-up: a pause that a reader of the stream hardly notices."""

# The frozen budget

DEVICE_NODES = 63
"""The size of tree that drafters are asked for on a GPU. With its root, it fills a graph of 64 rows."""
DEVICE_ASK = 0.25
"""The least chance of a node at which a draft network is asked. A call is taken to cost a tenth of a step, or a quarter
of a token, and to gain about a token if the node is accepted."""

# Measured costs

EXPERT_READING = 0.6
"""The share of a plain step that a mixture of experts is assumed to spend on reading its experts, until it is timed."""
COST_SAMPLES = 9
"""The timings kept for each number of nodes. Their median ignores a few slow passes."""
SETTLED_SAMPLES = 4
"""With this many timings, a number of nodes is known well enough to show a change in the machine's speed."""
RECENT_PASSES = 3
"""The passes that tell the machine's present speed: the fewest whose median ignores one slow pass."""
EXACT_COUNTS = 16
"""Up to here each number of nodes is timed apart, since kernels work in tiles. Larger ones share their timings."""
CALL_TIME_RATE = 1 / 8
"""The weight of the newest timing of a guesser. One timing is noisy, but the cost grows with the context."""

# Calibration

CONFIDENCE_BINS = 8
"""A drafter's error differs with its confidence. More bins would each take too long to fill."""
LONG_SHOT = 0.03
"""Guesses below this confidence are many and seldom right, so they have a bin of their own."""
PRIOR_HITS = 1.5
"""A drafter is believed until it has claimed about this many hits."""
BUDGET_MEMORY = 0.985
"""The budget's record fades over about a hundred guesses, so that it follows the passage at hand."""
GROWER_MEMORY = 0.998
"""The grower's record fades more slowly, since it is split over every combination of guessers."""

# Merging guesses

FAINT = 0.01
"""A guess with less confidence is dropped at once, which saves the time to calibrate it."""
OVERRULED = 0.1
"""The share of its confidence that a table's guess keeps when a model didn't name it: the model is nearly always
the one that is right."""
NETWORK_SHARE = 0.65
"""The weight of a small network's opinion against that of the tables, which are not far behind it."""
FIRST_NODES_FLOOR = 0.03
"""The least chance of a lone request's first two nodes. Even if they go unverified, they keep the record alive."""
WIDE_TREE = 8
"""A fixed budget above this asks for a wide tree, in which even long shots have a place."""

# Where a guesser that costs time per node is asked

NODE_GAIN = 0.12
"""The share by which asking at a certain node raises a step's tokens. The call must take less of the step's time."""
SURE_TABLE = 0.6
"""Where a table is this sure of a token, a network mostly agrees, so a measured budget doesn't pay for the call."""
BEST_CHILD = 0.4
"""The usual chance of a node's best child. There is no use in asking where even that would not be verified."""

# When a guesser that costs time per pass is asked

PASS_ROWS = 3
"""A request's rows in a draft pass where their cost isn't measured: in a batch, or under a budget with no clock."""
SURE_ROW = 0.8
"""A node this likely joins a pass whatever its row has cost, so that a few slow timings can't bar the row for good."""
UNTIMED_PASS = 0.3
"""The share of a plain step that a draft pass is assumed to take until it is timed. It is low enough for a trial
where a pass could pay, and high enough to avoid one in every batch that has no arithmetic to spare."""
COSTLY_NODES = 0.35
"""From this `Allowance.min_prob` on, verifying a node costs most of a token, so no draft pass could earn its time."""
TYPICAL_GUESS = 0.35
"""The usual chance of a table's best guess, assumed at nodes that don't exist yet."""
RUNNER_UP = 0.55
"""How often a model's second choice is right when its first is wrong."""
MODEL_ACCURACY = 0.8
"""How often a model's first choice is assumed to be right, until its record says otherwise."""
ACCURACY_GUESSES = 200
"""The guesses over which that record fades: enough that one hard passage doesn't shut the model out."""
ACCURACY_RECOVERY = 1 / 2000
TIME_RECOVERY = 0.002
"""In each step that a model is left out, its record and its timing improve by these shares, so it is tried again."""
