# See docs/install.md and docs/testing.md. Whatever these targets need is installed in .tools.

LINT_VERSION := 2.12.2
LINT_PREFIX  := $(CURDIR)/.tools/golangci-lint-$(LINT_VERSION)
LINT         := $(LINT_PREFIX)/bin/golangci-lint
CONDA        := $(shell command -v micromamba || command -v conda)
NFPM_VERSION := 2.48.0
NFPM         := $(CURDIR)/.tools/nfpm-$(NFPM_VERSION)/bin/nfpm
PACKAGE      := cmd/regkeep/deploy/package

PREFIX  ?= /usr/local
DESTDIR ?=

SEEDS := 1,2,3
FUZZTIME := 10m
# Each of these has one fuzz target.
FUZZED := agent/config agent/fleet agent/gateway agent/internal/consulconf agent/internal/workloads agent/internal/xds agent/setup/node reconcile/leak registry registry/consul registry/definitions
# Worked out once, and only if needed, so that `sudo make install` runs no git as root.
VERSION = $(eval VERSION := $(shell sh $(PACKAGE)/version.sh))$(VERSION)

ROOT    := $(DESTDIR)$(PREFIX)
# The tag lets the linker leave out the methods that nothing calls.
BUILD    = CGO_ENABLED=0 go build -trimpath -tags urfave_cli_no_template -ldflags '-s -w -X main.version=$(VERSION)'
SOURCES := go.mod go.sum $(shell find agent cmd reconcile registry tokens -type f ! -name '*_test.go' ! -path '*/testdata/*')

# What `make install` puts under PREFIX.
BINARY   := bin/regkeep
SERVICE  := lib/systemd/system/regkeep.service
SOCKET   := lib/systemd/system/regkeep.socket
WATCH    := lib/systemd/system/regkeep-consul-start.service
MAN      := share/man/man8/regkeep.8
FOR_BASH := share/bash-completion/completions/regkeep
FOR_ZSH  := share/zsh/site-functions/_regkeep
FOR_FISH := share/fish/vendor_completions.d/regkeep.fish

.PHONY: build install uninstall stage dist test test-lint test-alone test-units test-servers unit
.PHONY: test-current test-dist test-systemd test-terraform record soak fuzz bench lint demo clean

build:
	$(BUILD) -o bin/regkeep ./cmd/regkeep

# After `make build`, `sudo make install` needs no Go.
bin/regkeep: $(SOURCES)
	$(BUILD) -o $@ ./cmd/regkeep

install: bin/regkeep
	umask 022 && mkdir -p $(foreach file,$(BINARY) $(SERVICE) $(MAN) $(FOR_BASH) $(FOR_ZSH) $(FOR_FISH),'$(ROOT)/$(dir $(file))')
	install -m 755 bin/regkeep '$(ROOT)/$(BINARY)'
	umask 022 && bin/regkeep init systemd -bin '$(PREFIX)/$(BINARY)' >'$(ROOT)/$(SERVICE)'
	umask 022 && bin/regkeep init systemd-socket >'$(ROOT)/$(SOCKET)'
	umask 022 && bin/regkeep init systemd-consul-start -bin '$(PREFIX)/$(BINARY)' >'$(ROOT)/$(WATCH)'
	umask 022 && bin/regkeep init man >'$(ROOT)/$(MAN)'
	umask 022 && bin/regkeep completion bash >'$(ROOT)/$(FOR_BASH)'
	umask 022 && bin/regkeep completion zsh >'$(ROOT)/$(FOR_ZSH)'
	umask 022 && bin/regkeep completion fish >'$(ROOT)/$(FOR_FISH)'

uninstall:
	rm -f $(foreach file,$(BINARY) $(SERVICE) $(SOCKET) $(WATCH) $(MAN) $(FOR_BASH) $(FOR_ZSH) $(FOR_FISH),'$(ROOT)/$(file)')

# What a package holds besides the binary.
stage: build $(NFPM)
	sh $(PACKAGE)/version.sh '$(VERSION)'
	rm -rf dist/stage && mkdir -p dist/stage
	bin/regkeep init config -token-file /etc/regkeep/consul-token >dist/stage/regkeep.hcl
	bin/regkeep init systemd -bin /usr/bin/regkeep >dist/stage/regkeep.service
	bin/regkeep init systemd-socket >dist/stage/regkeep.socket
	bin/regkeep init systemd-consul-start -bin /usr/bin/regkeep >dist/stage/regkeep-consul-start.service
	bin/regkeep init man >dist/stage/regkeep.8 && gzip -9n dist/stage/regkeep.8
	set -e; for shell in bash zsh fish; do bin/regkeep completion $$shell >dist/stage/regkeep.$$shell; done

dist: stage
	rm -f dist/regkeep* dist/SHA256SUMS
	GOOS=linux  GOARCH=amd64 $(BUILD) -o dist/regkeep_$(VERSION)_linux_amd64 ./cmd/regkeep
	GOOS=linux  GOARCH=arm64 $(BUILD) -o dist/regkeep_$(VERSION)_linux_arm64 ./cmd/regkeep
	GOOS=darwin GOARCH=arm64 $(BUILD) -o dist/regkeep_$(VERSION)_darwin_arm64 ./cmd/regkeep
	set -e; export PACKAGE_VERSION=$$(sh $(PACKAGE)/version.sh '$(VERSION)'); \
	for arch in amd64 arm64; do \
		cp dist/regkeep_$(VERSION)_linux_$$arch dist/stage/regkeep; \
		for format in deb rpm; do \
			PACKAGE_ARCH=$$arch $(NFPM) package -f $(PACKAGE)/nfpm.yaml -p $$format -t dist; \
		done; \
	done
	rm -r dist/stage
	cd dist && $(if $(shell command -v sha256sum),sha256sum,shasum -a 256) regkeep* >SHA256SUMS

# These unit tests only compute, or simulate hours. The race detector makes them ten times as slow.
HEAVY := ^Test(ALongStall|OnlyATokenThatStarts|OneAnswerEnds|TokensOfAnotherCluster|RotateEveryWaits|AnyOrderOfEvents|APoolSpreads|RotationsFaster|AnExpiringToken|EarlyRevocation|FilesPastALimit|LongLists|CountsAreLimited|Planner|HidingInformation|ARunThatIsKilled|AWrongNameDoesNotEnd|WhatAWithdrawnTokenWrites|InAnyOrderOfEventsNoEntry|AChangeCostsNoReading|ProxysDeadToken|EntriesOnADeadTokenMove)
# Without real-time priority the race guard competes for the CPU, so its test runs alone.
ALONE := ^TestPromise4OwnerWins$$

# -count=1: the test cache cannot see that the integration tests build the binary.
# -vet=off: lint has run all of vet.
GO_TEST := go test -count=1 -vet=off

# Compiling takes much of the time. So the tools collect less garbage and write no debug information,
# a clone in another place finds its packages in the cache, and lint compiles with -race, which the
# tests then use again. The regkeep under test does not inherit GOGC.
test: export GOGC := 400
test: export GOFLAGS = $(shell go env GOFLAGS) -trimpath -gcflags=all=-dwarf=false
test:
	$(MAKE) -j test-lint test-alone
	$(MAKE) -j -k test-units test-servers

# It takes only the time that test-alone leaves.
test-lint:
	GOFLAGS='$(GOFLAGS) -race' nice -n 19 $(MAKE) lint

test-alone:
	$(GO_TEST) -run '$(ALONE)' ./integration

# -cpu 1: the race detector can crash when two threads of a testing/synctest test each
# start a timer that is already due.
test-units:
	$(GO_TEST) -race -cpu 1 -skip '$(HEAVY)' ./agent/... ./cmd/... ./reconcile/... ./registry/... ./tokens/...
	$(GO_TEST) -run '$(HEAVY)' ./agent ./agent/config ./agent/setup/node ./reconcile ./reconcile/orphan ./registry/definitions ./tokens

# In the tests that RACED matches, regkeep has the race detector. The harness that polls it does not.
RACED := Promise|Gateway|Reload|Rotat
test-servers:
	REGKEEP_RACE='$(RACED)' $(GO_TEST) -timeout 15m -skip '$(ALONE)' ./integration/...

COVERED := tokens reconcile agent registry

unit:
	@mkdir -p .tools
	@$(MAKE) -s -j $(COVERED:%=unit-%)

$(COVERED:%=unit-%): unit-%:
	go test -count=1 -coverpkg=./$*/... -coverprofile=.tools/$*.cover ./$*/... >.tools/$*.log || { cat .tools/$*.log; exit 1; }
	echo "$*: $$(go tool cover -func=.tools/$*.cover | awk 'END { print $$NF }') of statements"

# What the pinned Consul and Nomad lack. It needs CONSUL_BIN and NOMAD_BIN.
test-current:
	go test -tags current -count=1 -timeout 30m -run '^TestCurrent' ./integration

test-dist: dist
	go test -tags dist -count=1 -timeout 30m -run '^TestDist' ./integration

# What `regkeep setup servers -format terraform` prints, under OpenTofu with the real providers.
# TOFU_PREFIX names another directory that has bin/tofu, and the providers in plugins.
TOFU_PACKAGES := opentofu=1.11.5 terraform-provider-consul=2.23.0 terraform-provider-vault=5.9.0
TOFU_PREFIX   ?= $(CURDIR)/.tools/$(subst =,-,$(firstword $(TOFU_PACKAGES)))

test-terraform: $(TOFU_PREFIX)/bin/tofu
	TOFU_PREFIX='$(abspath $(TOFU_PREFIX))' go test -tags terraform -count=1 -timeout 30m -run '^TestTerraform' ./integration

$(TOFU_PREFIX)/bin/tofu:
	@test -n '$(CONDA)' || { echo 'put micromamba or conda on PATH, to have $(TOFU_PACKAGES) installed from conda-forge' >&2; exit 2; }
	$(CONDA) create -q -y -p '$(TOFU_PREFIX)' --override-channels -c conda-forge $(TOFU_PACKAGES)

# The package under a real systemd, in containers. It needs root, on Debian.
# REGKEEP_DEB names another package to test, and RUN selects tests.
RELEASED     := 83f2847
RELEASED_DEB := $(CURDIR)/.tools/regkeep-$(RELEASED).deb
SYSTEMD_ROOT := $(CURDIR)/.tools/systemd-root
REGKEEP_DEB  ?= $(CURDIR)/bin/regkeep.deb

test-systemd: $(SYSTEMD_ROOT) $(RELEASED_DEB) $(REGKEEP_DEB)
	sh integration/systemd/root.sh tools
	SYSTEMD_ROOT='$(SYSTEMD_ROOT)' RELEASED_DEB='$(RELEASED_DEB)' REGKEEP_DEB='$(abspath $(REGKEEP_DEB))' \
		go test -tags systemd -count=1 -v -timeout 30m -run '$(value RUN)' ./integration/systemd

$(SYSTEMD_ROOT):
	sh integration/systemd/root.sh build '$@'

$(CURDIR)/bin/regkeep.deb: stage
	cp bin/regkeep dist/stage/regkeep
	PACKAGE_VERSION=$$(sh $(PACKAGE)/version.sh '$(VERSION)') PACKAGE_ARCH=$$(go env GOARCH) \
		$(NFPM) package -f $(PACKAGE)/nfpm.yaml -p deb -t '$@'
	rm -r dist/stage

# The release's own Makefile builds it. Only this machine's package is kept, so nothing is cross-compiled.
$(RELEASED_DEB): | $(NFPM)
	rm -rf '$@.source' && mkdir -p '$@.source'
	git archive $(RELEASED) | tar -x -C '$@.source'
	$(MAKE) -C '$@.source' dist VERSION=0.0.0 NFPM='$(NFPM)' \
		BUILD="env -u GOOS -u GOARCH CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X main.version=$(RELEASED)'"
	mv '$@.source'/dist/*_$$(go env GOARCH).deb '$@'
	rm -r '$@.source'

record:
	@test -n '$(RELEASE)' || { echo 'name the release, as in: make record RELEASE=1.2.0' >&2; exit 2; }
	@test ! -e 'integration/testdata/releases/$(RELEASE)' || { echo '$(RELEASE) is recorded already; name a new release' >&2; exit 2; }
	go test -count=1 -run '^TestCompatible' ./integration -record '$(RELEASE)'

soak:
	$(MAKE) test-servers RACED=.
	go test -count=1 -v -timeout 6h -tags soak -run '^TestSoak' ./integration
	go test -count=1 -v -timeout 6h ./integration -run 'TestPromise4OwnerWins|TestOwnerLosesWithoutTheGuard' -races 2000
	go test -count=1 -v -timeout 6h ./integration -run TestEnvoyOutlivesEveryToken -mesh-within 3s
	go test -count=1 -v -timeout 6h ./integration -run TestPromise5CrashAnywhere -kills 200
	go test -count=1 -v -timeout 6h -tags soak ./integration/chaos -run TestChaos -seeds $(SEEDS)

# `make -j fuzz` runs them side by side.
fuzz: $(FUZZED:%=fuzz-%)

$(FUZZED:%=fuzz-%): fuzz-%:
	go test -run '^$$' -fuzz . -fuzztime $(FUZZTIME) -fuzzminimizetime 10x ./$*

BENCH := CGO_ENABLED=0 go test -run '^$$' -benchtime=1x -timeout 2h ./integration
# These mostly wait, so they run side by side.
IDLE := AtRest Names ServiceTokens

bench:
	$(MAKE) -j -O $(IDLE:%=bench-%)
	$(BENCH) -bench . -skip '^Benchmark($(subst $() ,|,$(IDLE)))$$'

$(IDLE:%=bench-%): bench-%:
	$(BENCH) -bench '^Benchmark$*$$'

# Its govet has every analyzer of go vet, and .golangci.yml names every build tag.
# A cache that is shared with another checkout gives findings in that one's files, which may be gone.
lint: $(LINT)
	GOLANGCI_LINT_CACHE='$(CURDIR)/.tools/lint-cache' $(LINT) run ./...

demo:
	@go run ./integration/demo

clean:
	rm -rf bin dist

$(LINT):
ifneq ($(CONDA),)
	$(CONDA) create -q -y -p $(LINT_PREFIX) --override-channels -c conda-forge golangci-lint=$(LINT_VERSION)
else
	GOBIN=$(LINT_PREFIX)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)
endif

$(NFPM):
	GOBIN=$(dir $(NFPM)) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v$(NFPM_VERSION)
