from infeed.text.records import Tokenised as Tokenised  # MOVED
