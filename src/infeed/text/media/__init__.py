"""Images and audio in chats.

`finding` takes them out of a record, `files` reads their headers and later their content, and `processor` knows which
tokens stand for each and makes a batch's arrays. `chats` joins the three for the records that are being tokenised.
"""
