# The demo and the tests. docs/testing.md describes them.

CARGO ?= cargo
RIG = $(CARGO) run --quiet --package rig --

.PHONY: demo test test-all test-races lint

demo:
	@echo 'Building the rig'
	@$(RIG) demo

test:
	@$(RIG) test

test-all:
	@$(RIG) test --all

test-races:
	@$(RIG) test --all races/side_by_side

lint:
	@$(RIG) test lint/
