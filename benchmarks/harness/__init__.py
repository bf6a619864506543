"""What all subjects share. Nothing here imports a subject. Start with `launch`.

command   a subject's parser, progress messages, output and exit status
launch    runs a function on fresh rank processes, with a timeout
forking   the same on ranks that are forked after the imports
rank      the program that each rank runs
results   the measurements of a training run, their summary, and the comparison of losses
notes     results that `make gpu` reads while a case is still running
report    Markdown tables, and the description of the machine
plots     SVG plots of results
"""
