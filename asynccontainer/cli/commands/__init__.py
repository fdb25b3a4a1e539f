"""The commands' handlers, a module for each group. `args.catalog` names them."""
