#include "isas.h"

#if defined(FOREDRAFT_AVXVNNI)
#include <cpuid.h>
#elif defined(FOREDRAFT_NEONDOT) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(FOREDRAFT_NEONDOT) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace {

#ifdef FOREDRAFT_AVXVNNI
// Not every compiler that has the instructions has their name in __builtin_cpu_supports.
bool has_avxvnni() {
    unsigned a, b, c, d;
    const bool has_subleaf = __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1;
    return has_subleaf && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
}
#endif

#ifdef FOREDRAFT_NEONDOT
bool has_dotprod() {
#if defined(__APPLE__)
    int has = 0;
    size_t size = sizeof has;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
#elif defined(HWCAP_ASIMDDP)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}
#endif

}  // namespace

const std::vector<const Isa*>& isas() {
    static const std::vector<const Isa*> found = [] {
        std::vector<const Isa*> list = {&ISA_PORTABLE};
#if defined(__x86_64__)
        if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return list;  // all such have F16C
        list.push_back(&ISA_AVX2);
#ifdef FOREDRAFT_AVXVNNI
        if (has_avxvnni()) list.push_back(&ISA_AVXVNNI);  // a CPU may have AVX-512 with it or without
#endif
        if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
            !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
            return list;
        list.push_back(&ISA_AVX512);
        if (__builtin_cpu_supports("avx512vnni")) list.push_back(&ISA_AVX512VNNI);
#endif
#ifdef FOREDRAFT_NEON
        list.push_back(&ISA_NEON);
#endif
#ifdef FOREDRAFT_NEONDOT
        if (has_dotprod()) list.push_back(&ISA_NEONDOT);
#endif
        return list;
    }();
    return found;
}
