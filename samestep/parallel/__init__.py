"""How a step is spread over processes. Nothing outside this package asks which layout is in use.

`launch` reads what was asked for, `world` joins the processes, and `layouts.build_layout` gives a `Layout`.
"""
