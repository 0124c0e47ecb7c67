"""msprobe's configuration check: its packs, its workbook and `ConfigChecker`."""
