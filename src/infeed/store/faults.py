from infeed.store.column import Faults as Faults  # MOVED
