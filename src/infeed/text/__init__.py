"""Records in, token ids and targets out.

`tokenising` finds the kind of the records, and runs them through it. Each kind has a file: `texts`, `pairs`, `chats`,
`preferences` and `words`. What the kinds share is in `records`, and what they ask of a tokenizer in `tokenizer`.
`extras` knows what else a record may hold that must not be passed over.

A chat becomes text before it is tokenised. That is the job of `rendering`, with `messages`, `stand_ins`, `turns` and
`jinja`. Worker processes import these five and `extras`, so they import nothing heavy. A chat's images and audio are
the job of `media`.
"""
