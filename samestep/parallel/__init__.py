"""Where tensors live and how they meet. Nothing outside this package asks which layout is in use.

`launch` reads what was asked for, `world` joins the processes, and `layout.build_layout` places the model.
"""
