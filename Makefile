# See docs/testing.md. Whatever these targets need is installed in .tools.

LINT_VERSION := 2.12.2
LINT_PREFIX  := $(CURDIR)/.tools/golangci-lint-$(LINT_VERSION)
LINT         := $(LINT_PREFIX)/bin/golangci-lint
CONDA        := $(shell command -v micromamba || command -v conda)

.PHONY: build test lint demo clean

build:
	CGO_ENABLED=0 go build -trimpath -o bin/regkeep ./cmd/regkeep

# -count=1: the test cache cannot see that the integration tests build the binary.
test: lint
	go test -race -count=1 -timeout 15m ./...

lint: $(LINT)
	$(LINT) run ./...
	go vet ./...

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
