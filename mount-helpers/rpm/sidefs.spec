# scripts/build-packages fills the build root, and puts the files that are included here beside this one.

# The files are ready, so they are neither stripped nor compressed again.
%global __os_install_post %{nil}
%global _build_id_links none
# Every rpm can read these.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: sidefs
Version: %{sidefs_version}
Release: 1
Summary: %{sidefs_summary}
License: Apache-2.0
Requires: fuse3, util-linux
Requires(post): /usr/sbin/useradd, coreutils, grep, sed, util-linux
Recommends: ca-certificates
Suggests: krb5-libs, python3

%description
%include %{_topdir}/description

%files -f %{_topdir}/list

# Each step runs Debian's script, with the arguments that dpkg would give it. rpm gives the number of versions that
# are installed once the step is done.
%post
if [ "$1" = 1 ]; then set -- configure; else set -- configure earlier-version; fi
%include %{_topdir}/postinst

%triggerin -- mlocate, plocate
set -- triggered
%include %{_topdir}/postinst

%preun
if [ "$1" = 0 ]; then set -- remove; else set -- upgrade; fi
%include %{_topdir}/prerm

%postun
if [ "$1" = 0 ]; then set -- purge; else set -- upgrade; fi
%include %{_topdir}/postrm
