"""The protocol by which all ranks launch the same collectives in the same order.

FSDP requires every rank to run the same modules in the same order. Here ranks may differ, and this
package keeps their collectives matched. It knows units only by number. Read it in this order:

    schedule.py    the protocol itself, as pure logic
    order.py       the order of collectives that the ranks learn for each kind of pass
    passes.py      where a pass begins and ends, and how the schedule reaches the engines
    votes.py       the votes, which also tell all ranks of failures and edits
    agreement.py   checking that all ranks were given the same arguments

`model_collectives.py` and `admission.py` extend the protocol to the collectives of split layers.
`auto_fence.py` makes a job with split layers serve a lone rank from the script's own waits.
`deferred.py` has the gathers that wait for an overlapped update.
`loss_factors.py` says what has been done to the loss of the running backward.
"""
