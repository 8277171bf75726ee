/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Runs code for a public time, so that its caller cannot time its secrets. See docs/guide/fixed-time-sections.md.
 *
 * Link with libpacer_fixed_time.a. Any thread may call these functions. They fail with a negative errno.
 * A work function must return: it may not throw or longjmp.
 */
#ifndef PACER_FIXED_TIME_H
#define PACER_FIXED_TIME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct pacer_budget {
	uint64_t worst_case_ns; /* The longest that the work takes when nothing preempts it. */
	uint64_t preemption_ns; /* What each preemption adds, for up to eight. */
	uint64_t overtime_ns;   /* An overrun is padded to a whole number of these. Not zero. */
};

#define PACER_OVERTIME 1

/*
 * Calls work(argument), and returns 0 when the budget is spent, or PACER_OVERTIME if it was overrun.
 * After a failure, work has not run. -EINVAL: budget or work is null, or overtime_ns is zero.
 */
int pacer_fixed_time(const struct pacer_budget *budget, void (*work)(void *argument), void *argument);

/*
 * Times work(argument, 0) to work(argument, runs - 1), and stores the time that only the fraction kappa exceeded.
 * -EINVAL: work or worst_case_ns is null, kappa is not between 0 and 1, or runs is not from 1 / kappa to 100,000,000.
 * -EAGAIN: fewer than 1 / kappa runs went without a preemption.
 */
int pacer_fixed_time_profile(double kappa, size_t runs, void (*work)(void *argument, size_t run), void *argument,
			     uint64_t *worst_case_ns);

/*
 * Pins the calling thread to a core and locks the process's memory. With realtime, the thread also runs under
 * SCHED_FIFO. -EINVAL: it may not use that core. -ENOMEM or -EPERM: it needs CAP_IPC_LOCK or CAP_SYS_NICE.
 */
int pacer_fixed_time_isolate(size_t core, bool realtime);

/* A thread's hold on its core. Only the thread that made it may use or free it. */
struct pacer_isolation;

/* Memory that the work reads or writes at places that depend on a secret. */
struct pacer_table {
	const void *start;
	size_t size;
};

#define PACER_PROTECT_SIBLINGS 0x01    /* No other process runs on the core's SMT siblings. */
#define PACER_PROTECT_REAL_TIME 0x02   /* No ordinary thread preempts a run. */
#define PACER_PROTECT_CACHES 0x04      /* A run ends by flushing the tables and overwriting the core's caches. */
/* The next two hold only if the process's other threads stay off the core. */
#define PACER_PROTECT_L1D_FLUSH 0x08   /* The kernel flushes the L1 data cache before another process runs. */
#define PACER_PROTECT_PREDICTORS 0x10  /* The kernel clears the indirect branch predictors before then too. */
#define PACER_PROTECT_CACHE_SHARE 0x20 /* No other process can fill the thread's ways of the last-level cache. */

#define PACER_EXPOSED 2

/*
 * Pins the calling thread to a core, turns on each protection that it can, and stores a handle. The tables' memory must
 * stay readable until that is freed. cache_group is a resctrl group to join, or null to stay in the present one.
 * -EINVAL: a null pointer, or the thread may not use that core. -EBUSY: the thread has an isolation already.
 */
int pacer_isolation_new(size_t core, const struct pacer_table *tables, size_t count, const char *cache_group,
			struct pacer_isolation **isolation);

/* The PACER_PROTECT_ bits that are in force. */
unsigned pacer_isolation_in_force(const struct pacer_isolation *isolation);

/* How one protection is provided, or why it is not. The text lasts as long as the handle. Null for an unknown bit. */
const char *pacer_isolation_explain(const struct pacer_isolation *isolation, unsigned protection);

/*
 * Calls work(argument), which may hold any number of fixed-time sections, and then cleanses the core once.
 * Returns 0, or these bits: PACER_EXPOSED if the thread left the core before it was cleansed, and PACER_OVERTIME if the
 * cleansing overran its padding. After a failure, work has not run.
 * -ENOTSUP: a protection in required is not in force. -EPERM: the thread has lost its right to real-time priority.
 * -EINVAL: isolation or work is null, or the thread was moved to another core.
 */
int pacer_isolation_run(const struct pacer_isolation *isolation, unsigned required, void (*work)(void *argument),
			void *argument);

/* Null is allowed. The thread stays pinned. */
void pacer_isolation_free(struct pacer_isolation *isolation);

#ifdef __cplusplus
}
#endif

#endif
