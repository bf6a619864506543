"""`zeroimpl estimate`: predicts a job's memory and traffic. Start with `rows.py`.

job.py         the cluster, and the settings (a stage and its stores) to compare
configs.py     the config of each setting
models.py      builds the model on the meta device, from its config or a number of parameters
recording.py   records one micro-batch as a list of events
fake_mode.py   runs that micro-batch on tensors without values
experts.py     makes its experts run split, with the tokens spread evenly
sequences.py   makes it run on one rank's slice of the tokens
pretended.py   the runtime without peers on which those two run
masks.py       the masks of a sliced model with a sliding window
tiles.py       makes it run in tiles, but only a few of them
repeats.py     runs and simulates only a few of many identical blocks
rows.py        has `engine/simulation` replay the events, for one row of the table
advice.py      recommends a row, or says what would make one fit
remedies.py    the changes to a job that leave fewer activations
longest.py     finds the longest sequence that fits, with each of those
output.py      prints the result
"""
