"""Optional abilities of an op. An op inherits only those that it has, and the workflow asks by `isinstance`.

- `fusion.Fusable`: for a few rows, its columns can be transformed in one call.
- `given_state.MayBeGiven`: its state may come from an argument or from Merlin, without a fit.
- `ids.ReadsIds` and `ids.KeepsIds`: it takes columns as ids or keys, or passes ids on.
- `joint_finish.FinishedTogether`: the states of its columns depend on one another.
- `numbers.ReadsNumbers`: it computes with its inputs, so decimals and vectors reach it as numbers.
- `partial_fit.Extendable`: `partial_fit` can add data to its state.
- `partial_fit.ExtendableOnDisk`: it can even if that state is larger than memory.
- `revision.Revised`: its rule has been corrected, and saved workflows keep the one that they had.
- `spilling.Spillable`: its statistics may be larger than memory.
- `user_code.RunsUserCode`: it calls a user's function, which must treat each row on its own.
"""
