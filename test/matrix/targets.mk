# Other major versions, monitoring and coverage.

MAJORS = 15 16 17 18

# The targets below run one after another, since they share the build folders.
test-matrix:
	+@failed=; \
	for target in $(MAJORS:%=test-on-%) test-upgrade; do \
		$(MAKE) --no-print-directory $$target || failed="$$failed $$target"; \
	done; \
	[ -z "$$failed" ] || { echo "failed:$$failed"; exit 1; }

test-on-%:
	+@config=$$(test/setup --major $*) && PG_CONFIG=$$config $(MAKE) --no-print-directory test

regress-on-%:
	+@config=$$(test/setup --major $*) && PG_CONFIG=$$config test/sandbox --variant $(VARIANT) \
		$(MAKE) --no-print-directory regress-in-sandbox

# pg_upgrade treats slots in one way up to 16, and in another from 17.
test-upgrade:
	+@$(MAKE) --no-print-directory upgrade-from-15
	+@$(MAKE) --no-print-directory upgrade-from-17

# Both come from one source: pg_upgrade can fail from a minor release that is newer than its target.
upgrade-from-%:
	+@old=$$(test/setup --conda $*) && new=$$(test/setup --conda $(lastword $(MAJORS))) && \
		PG_CONFIG=$$old NEW_PG_CONFIG=$$new test/sandbox python -m pytest test/matrix/upgrade.py

test-monitoring:
	+@programs=$$(test/setup --alerts) && \
		PATH=$$programs:$$PATH test/sandbox python -m pytest test/monitoring/exporter.py

# The servers' user may not reach the checkout, so the counts are gathered outside it. A failing
# test fails the target, but only after the report.
coverage:
	+@counts=$$(mktemp -d /tmp/gcsink-coverage-XXXXXX) && trap 'rm -rf $$counts' EXIT && \
	chmod 1777 $$counts && mkdir -p build/coverage && \
	find build/coverage -name '*.gcda' -delete && \
	{ GCOV_PREFIX=$$counts $(MAKE) --no-print-directory test VARIANT=coverage; status=$$?; } && \
	cp -r $$counts$(CURDIR)/build/coverage/src build/coverage/ && \
	python3 test/coverage_report.py build/coverage && exit $$status

.PHONY: test-matrix test-upgrade test-monitoring coverage
