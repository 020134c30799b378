<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="trtfleet check" tests="1" failures="0" errors="1" skipped="0">
    <testcase classname="trtfleet" name="the check finishes">
      <error message="it was stopped, or is still running" />
    </testcase>
  </testsuite>
</testsuites>
