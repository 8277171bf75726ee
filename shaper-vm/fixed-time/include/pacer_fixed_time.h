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

#ifdef __cplusplus
}
#endif

#endif
