// SPDX-License-Identifier: MIT OR Apache-2.0
/* What the header promises. Times are bounded from below only, to suit a busy machine. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include <pacer_fixed_time.h>

#define MS 1000000ULL
#define EXPECT(claim) expect(claim, #claim)

static void expect(bool holds, const char *claim)
{
	if (!holds) {
		fprintf(stderr, "not so: %s\n", claim);
		exit(1);
	}
}

static uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static void count(void *calls)
{
	++*(size_t *)calls;
}

static void dawdle(void *calls)
{
	for (uint64_t start = now(); now() - start < 10000;)
		;
	count(calls);
}

static void rehearse(void *calls, size_t run)
{
	EXPECT(run == *(size_t *)calls);
	dawdle(calls);
}

static unsigned long locked_kib(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	unsigned long kib = 0;
	char line[256];

	if (!status)
		return 0;
	while (fgets(line, sizeof(line), status) && sscanf(line, "VmLck: %lu", &kib) != 1)
		;
	fclose(status);
	return kib;
}

static void nap(void *calls)
{
	nanosleep(&(struct timespec){ .tv_nsec = 100 * MS }, NULL);
	count(calls);
}

static void note_policy(void *policy)
{
	*(int *)policy = sched_getscheduler(0);
}

/* Which protections are in force depends on the machine and the user, but no machine has this resctrl group. */
static void isolated_runs(int core)
{
	static const char secrets[5000] = { 1 };
	const struct pacer_table table = { secrets + 1, sizeof(secrets) - 1 }, nowhere = { NULL, 1 };
	struct pacer_isolation *isolation = NULL, *second = NULL;
	int policy = -1, former = sched_getscheduler(0), status;
	unsigned in_force;
	size_t calls = 0;

	EXPECT(pacer_isolation_new(SIZE_MAX, &table, 1, NULL, &isolation) == -EINVAL);
	EXPECT(pacer_isolation_new(core, NULL, 1, NULL, &isolation) == -EINVAL);
	EXPECT(pacer_isolation_new(core, &nowhere, 1, NULL, &isolation) == -EINVAL);
	EXPECT(pacer_isolation_new(core, &table, 1, NULL, NULL) == -EINVAL);
	EXPECT(pacer_isolation_new(core, &table, 1, "pacer-absent", &isolation) == 0);
	EXPECT(pacer_isolation_new(core, NULL, 0, NULL, &second) == -EBUSY && !second);

	in_force = pacer_isolation_in_force(isolation);
	for (unsigned bit = 1; bit <= PACER_PROTECT_CACHE_SHARE; bit <<= 1) {
		EXPECT(*pacer_isolation_explain(isolation, bit));
		calls = 0;
		status = pacer_isolation_run(isolation, bit, count, &calls);
		EXPECT((in_force & bit) ? status >= 0 && calls == 1 : status == -ENOTSUP && calls == 0);
	}
	EXPECT(!(in_force & PACER_PROTECT_CACHE_SHARE));
	EXPECT(!pacer_isolation_explain(isolation, PACER_PROTECT_SIBLINGS | PACER_PROTECT_CACHES));
	EXPECT(pacer_isolation_run(isolation, 1U << 31, count, &calls) == -ENOTSUP);
	EXPECT(pacer_isolation_run(isolation, 0, NULL, NULL) == -EINVAL);
	EXPECT(pacer_isolation_run(NULL, 0, count, &calls) == -EINVAL);

	EXPECT(pacer_isolation_run(isolation, in_force, note_policy, &policy) >= 0);
	EXPECT(policy == ((in_force & PACER_PROTECT_REAL_TIME) ? SCHED_FIFO : former));
	EXPECT(sched_getscheduler(0) == former);
	status = pacer_isolation_run(isolation, 0, nap, &calls);
	EXPECT(status > 0 && (status & PACER_EXPOSED));

	pacer_isolation_free(isolation);
	pacer_isolation_free(NULL);
	EXPECT(pacer_isolation_new(core, NULL, 0, NULL, &second) == 0);
	pacer_isolation_free(second);
}

int main(void)
{
	const struct pacer_budget ample = { .worst_case_ns = 20 * MS, .preemption_ns = 100 * MS, .overtime_ns = 1 };
	const struct pacer_budget tight = { .worst_case_ns = 1, .overtime_ns = 20 * MS };
	const struct pacer_budget stepless = { .worst_case_ns = 1, .preemption_ns = 1 };
	uint64_t start, worst_case = 0;
	int core = sched_getcpu(), status = PACER_OVERTIME;
	size_t calls = 0;
	cpu_set_t cores;

	EXPECT(pacer_fixed_time(NULL, count, &calls) == -EINVAL);
	EXPECT(pacer_fixed_time(&ample, NULL, &calls) == -EINVAL);
	EXPECT(pacer_fixed_time(&stepless, count, &calls) == -EINVAL);
	EXPECT(pacer_fixed_time_profile(0.001, 999, rehearse, &calls, &worst_case) == -EINVAL);
	EXPECT(pacer_fixed_time_profile(0.1, SIZE_MAX, rehearse, &calls, &worst_case) == -EINVAL);
	EXPECT(pacer_fixed_time_profile(0.1, 100, rehearse, &calls, NULL) == -EINVAL);
	EXPECT(pacer_fixed_time_isolate(SIZE_MAX, false) == -EINVAL);
	EXPECT(calls == 0 && locked_kib() == 0);

	EXPECT(pacer_fixed_time_profile(0.1, 100, rehearse, &calls, &worst_case) == 0);
	EXPECT(calls == 100 && worst_case >= 10000);

	/* A stall longer than any allowance is an overtime, but not five times in a row. */
	for (int tries = 0; tries < 5 && status == PACER_OVERTIME; tries++) {
		calls = 0;
		start = now();
		status = pacer_fixed_time(&ample, count, &calls);
		EXPECT(calls == 1 && now() - start >= 20 * MS);
	}
	EXPECT(status == 0);
	start = now();
	EXPECT(pacer_fixed_time(&tight, dawdle, &calls) == PACER_OVERTIME);
	EXPECT(calls == 2 && now() - start >= 20 * MS);

	EXPECT(pacer_fixed_time_isolate(core, false) == 0);
	EXPECT(sched_getaffinity(0, sizeof(cores), &cores) == 0);
	EXPECT(CPU_COUNT(&cores) == 1 && CPU_ISSET(core, &cores) && locked_kib() > 0);

	/* An ordinary user's limit on locked memory may have no room for the eviction buffer. */
	munlockall();
	isolated_runs(core);
	return 0;
}
