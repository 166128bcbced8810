import sys

from detcap_cli import main

sys.exit(main())
