from opweld.errors import import_tools

import_tools("cli", "the opweld command").main()
