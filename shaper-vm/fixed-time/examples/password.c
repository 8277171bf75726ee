// SPDX-License-Identifier: MIT OR Apache-2.0
/* Checks a guess with a comparison that stops at the first wrong byte, in a time that does not show where. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include <pacer_fixed_time.h>

static const char password[] = "open sesame";

struct attempt {
	const char *guess;
	bool right;
};

static void check(void *argument)
{
	struct attempt *attempt = argument;

	attempt->right = strcmp(attempt->guess, password) == 0;
}

/* A profile must include the slowest inputs. */
static void check_sample(void *argument, size_t run)
{
	struct attempt *attempt = argument;

	attempt->guess = run % 2 ? "open sesame" : "open barley";
	check(attempt);
}

static int fail(const char *what, int status)
{
	fprintf(stderr, "cannot %s: %s\n", what, strerror(-status));
	return 2;
}

int main(int argc, char **argv)
{
	struct pacer_budget budget = { .preemption_ns = 300000, .overtime_ns = 1000000 };
	struct attempt attempt = { 0 };
	int status;

	if (argc != 2) {
		fputs("usage: password GUESS\n", stderr);
		return 2;
	}
	status = pacer_fixed_time_isolate(sched_getcpu(), false);
	if (status < 0)
		return fail("pin the thread and lock its memory", status);
	status = pacer_fixed_time_profile(1e-5, 200000, check_sample, &attempt, &budget.worst_case_ns);
	if (status < 0)
		return fail("profile", status);

	attempt.guess = argv[1];
	status = pacer_fixed_time(&budget, check, &attempt);
	if (status < 0)
		return fail("check the guess", status);
	if (status == PACER_OVERTIME)
		fputs("the check ran over its budget\n", stderr);
	puts(attempt.right ? "right" : "wrong");
	return 0;
}
