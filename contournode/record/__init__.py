"""A patient's record: which CTs, structure sets, plans and doses belong together, and which of them are current.

It goes by references, intent, approval and the objects' own dates. The order of the objects, and how often each comes,
decides nothing. Only `headers` reads files.
"""
