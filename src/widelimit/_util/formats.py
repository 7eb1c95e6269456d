from widelimit._util.checks import check_format as check_format
