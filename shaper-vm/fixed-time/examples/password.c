// SPDX-License-Identifier: MIT OR Apache-2.0
/* Checks a guess with a comparison that stops at the first wrong byte, and hides where from clocks and caches. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include <pacer_fixed_time.h>

static const char password[] = "open sesame";

struct attempt {
	const char *guess;
	bool right;
	struct pacer_budget budget;
	int status;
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

/* A server would check all the guesses that are waiting here, and pay for one cleansing. */
static void check_in_fixed_time(void *argument)
{
	struct attempt *attempt = argument;

	attempt->status = pacer_fixed_time(&attempt->budget, check, attempt);
}

static int fail(const char *what, int status)
{
	fprintf(stderr, "cannot %s: %s\n", what, strerror(-status));
	return 2;
}

int main(int argc, char **argv)
{
	struct attempt attempt = { .budget = { .preemption_ns = 300000, .overtime_ns = 1000000 } };
	const struct pacer_table table = { password, sizeof(password) };
	struct pacer_isolation *isolation;
	int status;

	if (argc != 2) {
		fputs("usage: password GUESS\n", stderr);
		return 2;
	}
	status = pacer_isolation_new(sched_getcpu(), &table, 1, NULL, &isolation);
	if (status < 0)
		return fail("isolate the thread", status);
	for (unsigned bit = 1; bit <= PACER_PROTECT_CACHE_SHARE; bit <<= 1)
		if (!(pacer_isolation_in_force(isolation) & bit))
			fprintf(stderr, "warning: %s\n", pacer_isolation_explain(isolation, bit));
	status = pacer_fixed_time_profile(1e-5, 200000, check_sample, &attempt, &attempt.budget.worst_case_ns);
	if (status < 0)
		return fail("profile", status);
	/* The profile had warm caches, and a run starts with cleansed ones. */
	attempt.budget.worst_case_ns += 10000;

	attempt.guess = argv[1];
	status = pacer_isolation_run(isolation, PACER_PROTECT_CACHES, check_in_fixed_time, &attempt);
	pacer_isolation_free(isolation);
	if (status < 0 || attempt.status < 0)
		return fail("check the guess", status < 0 ? status : attempt.status);
	if ((status | attempt.status) & PACER_OVERTIME)
		fputs("the check ran over its budget\n", stderr);
	if (status & PACER_EXPOSED)
		fputs("other code may have run on the core before it was cleansed\n", stderr);
	puts(attempt.right ? "right" : "wrong");
	return 0;
}
