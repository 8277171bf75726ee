// SPDX-License-Identifier: MIT OR Apache-2.0
/* What the header promises. Times are bounded from below only, to suit a busy machine. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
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
	return 0;
}
