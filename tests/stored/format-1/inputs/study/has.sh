grep -q "$1" errors.log
