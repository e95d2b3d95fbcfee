"""A full-screen view of a diff, with a list of files, search, and a choice of what to apply.

Guarantees: text from a call is escaped, wrapped by us, and drawn after a bar, or at the end of a
row that we began, so it can imitate neither a file's heading nor the status rows; and no key in
the pager answers the question.
"""
