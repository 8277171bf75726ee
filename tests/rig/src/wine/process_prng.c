/*
 * bcryptprimitives.dll, which Rust's standard library needs for random numbers, and which Debian 12's Wine lacks. Every
 * supported Windows has it.
 */
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T length)
{
	return length <= MAXDWORD && RtlGenRandom(bytes, (ULONG)length);
}
